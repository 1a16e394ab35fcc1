"""Two tools that a model chains. The second waits for your approval.

fumehood run --tools examples/weather_calendar.py --out plans \
    "Put a picnic in Lisbon in my calendar, on the driest of the next three days."
"""

import datetime
import json
from typing import Annotated, TypedDict

from fumehood.tools import Field, ToolError, tool

RAIN = {"lisbon": [70, 10, 40, 20, 0], "oslo": [90, 80, 30, 60, 50]}  # made up


class Day(TypedDict):
    date: datetime.date
    rain_percent: int


@tool(stateless=True, repeatable=True)
def get_forecast(city: str, days: Annotated[int, Field(ge=1, le=5)] = 3) -> list[Day]:
    """Get the chance of rain for the coming days. Use it before planning anything outdoors."""
    if city.lower() not in RAIN:
        raise ToolError(f"There is no forecast for {city}. The cities are: {', '.join(RAIN)}.")
    today = datetime.date.today()
    return [
        Day(date=today + datetime.timedelta(ahead), rain_percent=rain)
        for ahead, rain in enumerate(RAIN[city.lower()][:days], 1)
    ]


@tool(irreversible=True)
def add_event(title: Annotated[str, Field(min_length=1)], date: datetime.date) -> str:
    """Add an event to the user's calendar. Use it once the date is settled."""
    with open("calendar.jsonl", "a") as calendar:
        print(json.dumps({"title": title, "date": date.isoformat()}), file=calendar)
    return f"Added {title} on {date:%A}."
