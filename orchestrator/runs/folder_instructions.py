"""Decides when the model is given the instructions of a folder below the top of the project."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fumehood.orchestrator.runs import model_text


def due(
    waiting: Mapping[str, str], inputs: Iterable[Any], changed_paths: Iterable[str]
) -> dict[str, str]:
    """Return the words for the model, by file, of the instructions that a turn's calls came near.

    `waiting` has the text of each file that the model has not been given. A call comes near if its
    input names the file's folder, or if it has changed something in there.
    """
    used = json.dumps([*inputs, *changed_paths], ensure_ascii=False).replace("\\n", " ")
    found = {}
    for path, text in waiting.items():
        folder = re.escape(posixpath.dirname(path))
        if re.search(rf"(?<![\w.-]){folder}(?![\w.-])", used):
            _, section = model_text.project_instructions(path, text)
            found[path] = section.strip()
    return found
