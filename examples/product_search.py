"""A tool whose enums, bounds and defaults come from its signature.

fumehood call search_products --tools examples/product_search.py \
    --input '{"category": "audio", "max_price": 100}'
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from fumehood.tools import Field, tool

Category = Literal["audio", "kitchen", "outdoor"]


@dataclass
class Product:
    name: str
    category: Category
    price: float
    rating: float


CATALOGUE = [  # made up
    Product("Studio headphones", "audio", 149.0, 4.7),
    Product("Travel earbuds", "audio", 39.5, 4.1),
    Product("Shelf speaker", "audio", 89.0, 4.4),
    Product("Cast-iron pan", "kitchen", 32.0, 4.8),
    Product("Two-person tent", "outdoor", 210.0, 4.5),
]


@tool(stateless=True, repeatable=True)
def search_products(
    category: Category,
    max_price: Annotated[float, Field(gt=0, le=10_000)] = 10_000,
    sort: Literal["price", "rating"] = "rating",
    limit: Annotated[int, Field(ge=1, le=20)] = 5,
) -> list[Product]:
    """Search the shop's catalogue. Use it when the user wants to find or compare products.

    Args:
        max_price: In dollars.
        sort: The cheapest first, or the best rated first.
    """
    found = [p for p in CATALOGUE if p.category == category and p.price <= max_price]
    return sorted(found, key=lambda p: p.price if sort == "price" else -p.rating)[:limit]
