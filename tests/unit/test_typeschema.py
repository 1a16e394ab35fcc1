from __future__ import annotations

import dataclasses
import datetime
import enum
import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NewType, NotRequired, Required, TypedDict

import pydantic
import pytest

from fumehood.tools import Field
from fumehood.tools.typeschema import from_json, schema_of, to_json
from fumehood.tools.validate import problems


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Cat:
    kind: Literal["cat"]
    legs: ClassVar[int] = 4


@dataclasses.dataclass
class Dog:
    kind: Literal["dog"]


class Strict(TypedDict):
    a: int
    b: NotRequired[int]


class Loose(TypedDict, total=False):
    a: Required[int]
    b: int


class Inner(pydantic.BaseModel):
    n: int = pydantic.Field(ge=1)


class Outer(pydantic.BaseModel):
    inner: list[Inner]


@pytest.mark.parametrize(
    ("kind", "given", "wanted", "wrong"),
    [
        (Cat | Dog, {"kind": "dog"}, Dog("dog"), {"kind": "cow"}),
        (Literal["today"] | datetime.date, "2026-01-02", datetime.date(2026, 1, 2), 1),
        (int | None, 2.0, 2, 2.5),
        (float | int, 2, 2, "2"),
        (dict[int, Colour], {"1": "red"}, {1: Colour.RED}, {"1": "blue"}),
        (tuple[int, Path], [1, "a"], (1, Path("a")), [1]),
        (tuple[str, ...], ["a", "b"], ("a", "b"), [1]),
        (set[NewType("Id", int)], [1], {1}, ["1"]),
        (Literal[Colour.RED], "red", Colour.RED, "RED"),
        (Strict, {"a": 1}, {"a": 1}, {"b": 1}),
        (Loose, {"a": 1}, {"a": 1}, {"b": 1}),
        (Annotated[list[int], Field(max_length=1)], [1], [1], [1, 2]),
        (
            list[Outer],
            [{"inner": [{"n": 1}]}],
            [Outer(inner=[Inner(n=1)])],
            [{"inner": [{"n": 0}]}],
        ),
    ],
)
def test_a_value_passes_its_schema_becomes_its_type_and_goes_back(kind, given, wanted, wrong):
    assert (problems(schema_of(kind), given), bool(problems(schema_of(kind), wrong))) == ("", True)
    assert repr(from_json(kind, given)) == repr(wanted)
    assert json.loads(json.dumps(wanted, default=to_json)) == given
