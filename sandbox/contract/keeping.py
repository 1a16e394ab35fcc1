"""How a sandbox or a run is kept: under which labels, and for how long."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import duration, quoted, strings
from fumehood.tools.result import InvalidInput

_MAX_LABELS = 64
_MAX_VALUE_CHARACTERS = 1000
_LABEL_NAME = re.compile(r"\w[\w./-]{0,127}", re.ASCII)
_MAX_TTL_SECONDS = 100 * 365 * 86400


def parse_labels(value: Any, name: str) -> tuple[str, ...]:
    """Return labels as NAME=VALUE strings, from such strings or a mapping. A later one wins.

    A NAME alone has an empty value. Raises `InvalidInput` that calls the option `name`.
    """
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [label.partition("=")[::2] for label in strings(value, name)]
    for label, text in pairs:
        if not isinstance(label, str) or not _LABEL_NAME.fullmatch(label):
            raise InvalidInput(
                f"{quoted(label)} cannot name a label: use up to 128 letters, digits, '_', '.', "
                "'/' and '-'"
            )
        if not isinstance(text, str):
            raise InvalidInput(f"the label {label} must be a string, not {quoted(text)}")
        if len(text) > _MAX_VALUE_CHARACTERS or not text.isprintable():
            raise InvalidInput(
                f"the label {label} must be one line of text, of at most "
                f"{_MAX_VALUE_CHARACTERS:,} characters, not {quoted(text)}"
            )
    labels = dict(pairs)
    if len(labels) > _MAX_LABELS:
        raise InvalidInput(f"there may be at most {_MAX_LABELS} labels")
    return tuple(f"{label}={text}" for label, text in labels.items())


def has_labels(labels: Mapping[str, str], wanted: tuple[str, ...]) -> bool:
    """Return whether `labels` have every NAME=VALUE that is `wanted`. NAME= matches any value."""
    pairs = (label.split("=", 1) for label in wanted)
    return all(label in labels and text in ("", labels[label]) for label, text in pairs)


def _parse_ttl(value: Any, name: str) -> float | None:
    """Return a time to live in seconds, or None for "never". Raises `InvalidInput`."""
    if isinstance(value, str) and value.strip().lower() == "never":
        return None
    seconds = duration(value, name)
    if seconds > _MAX_TTL_SECONDS:
        raise InvalidInput(f"{name} must be at most 100 years, or never")
    return seconds


class Keeping(Options):
    """The labels by which a sandbox or a run is found, and how long it is kept."""

    labels: Annotated[
        tuple[str, ...],
        Option(
            parse_labels,
            "NAME=VALUE",
            "A label, by which `ps --label` finds it.",
            alias="label",
            keyword_type="Strings | Mapping[str, str]",
        ),
    ] = ()
    ttl: Annotated[
        float | None,
        Option(
            _parse_ttl,
            "AGE",
            "Delete it, with its files, once it has gone unused for so long: 2h, 7d or never.",
            "never",
        ),
    ] = None

    @property
    def label_values(self) -> dict[str, str]:
        """Return the value of each label, by its name."""
        return dict(label.split("=", 1) for label in self.labels)
