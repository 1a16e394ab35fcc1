"""Prints orchestrator/client/keywords.py, from the models of the options."""

from fumehood.orchestrator.agents.agent import AgentChanges
from fumehood.orchestrator.client.keyword_options import (
    ForkOptions,
    GradeOptions,
    RunOptions,
    SandboxOptions,
)
from fumehood.sandbox.config.models import OptionField, Options
from fumehood.sandbox.contract.keeping import Keeping

HEADER = '''"""The keywords of the client's methods, for type checkers. `make docs` writes this."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from fumehood.tools.result import Json

Text = str | os.PathLike[str]
Strings = Text | Sequence[Text]'''

# Each typed dict's name gives the model that it is made from, and the methods that take it.
MODELS: dict[str, tuple[type[Options], str]] = {
    "SandboxKeywords": (SandboxOptions, "`Client.sandbox`"),
    "RunKeywords": (RunOptions, "`Client.start` and `Client.submit`"),
    "ChangeKeywords": (AgentChanges, "`Run.resume`"),
    "ForkKeywords": (ForkOptions, "`Run.fork`"),
    "GradeKeywords": (GradeOptions, "`Run.check`"),
    "KeepingKeywords": (Keeping, "`Sandbox.fork`"),
}


def keyword_type(model: type[Options], field: OptionField) -> str:
    """Return the annotation of an option's keyword. A number may also be given as its flag is."""
    annotation = model.model_fields[field.name].annotation
    if field.option.keyword_type:
        return field.option.keyword_type
    if field.is_list:
        return "Strings"
    if annotation is bool:
        return "bool"
    if annotation in (int, int | None):
        return "int | str"
    if annotation in (float, float | None):
        return "float | str"
    return "Text" if "FILE" in field.option.metavar else "str"


def main() -> None:
    """Print a typed dict for each of the `MODELS`."""
    print(HEADER)
    for name, (model, methods) in MODELS.items():
        print(f"\n\nclass {name}(TypedDict, total=False):")
        print(f'    """The keywords of {methods}. None stands for the default."""\n')
        for field in model.fields().values():
            print(f"    {field.name}: {keyword_type(model, field)} | None")


if __name__ == "__main__":
    main()
