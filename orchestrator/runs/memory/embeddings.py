"""Finds notes by meaning, with a small embedding model that runs in this process."""

import functools
import hashlib
import importlib.util
import os
import threading
from typing import Any

from fumehood.orchestrator.service.backend.memories import Memories, Note
from fumehood.sandbox.config import settings
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_DEFAULT = "Xenova/all-MiniLM-L6-v2"
_loading = threading.Lock()


def is_installed() -> bool:
    return importlib.util.find_spec("fastembed") is not None


@functools.cache
def _model(name: str) -> Any:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    folder = os.path.expanduser(name) if os.path.isdir(os.path.expanduser(name)) else None
    known = {model["model"].lower() for model in TextEmbedding.list_supported_models()}
    if name.lower() not in known:  # taken for a sentence-transformers model, exported to ONNX
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=0)
    return TextEmbedding(name, str(settings.home() / "models"), specific_model_path=folder)


def _embedded(name: str, texts: list[str]) -> list[Any]:
    try:
        with _loading:
            model = _model(name)
        return list(model.embed(texts, batch_size=32))
    except Exception as error:  # from the hub, the tokenizer or the runtime
        raise Failure(
            f"The embedding model {name} cannot be used ({one_line(str(error), 300)}). "
            "FUMEHOOD_EMBEDDINGS names another, or a folder.",
            "tool_failed",
        ) from None


def closest(memories: Memories, memory: str, notes: list[Note], query: str) -> list[Note]:
    """The notes, best first. Those that were never embedded are now. Raises `Failure`."""
    import numpy

    if not notes:
        return []
    name = settings.get("FUMEHOOD_EMBEDDINGS") or _DEFAULT
    texts = [f"{note['task']}\n{note['summary']}" for note in notes]
    keys = [hashlib.sha256(f"{name}\0{text}".encode()).hexdigest()[:24] for text in texts]
    stored = memories.vectors(memory)
    missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in stored}
    missing = dict(sorted(missing.items(), key=lambda pair: len(pair[1])))  # for even batches
    asked, *made = _embedded(name, [query[:2000], *missing.values()])
    new = {key: v.astype("<f2").tobytes() for key, v in zip(missing, made, strict=True)}
    memories.update_vectors(memory, new, stored.keys() - set(keys))
    stored |= new
    scores = numpy.stack([numpy.frombuffer(stored[key], "<f2") for key in keys]) @ asked
    return [notes[place] for place in numpy.argsort(-scores, kind="stable")]
