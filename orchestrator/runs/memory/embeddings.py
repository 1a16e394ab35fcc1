"""Finds notes by meaning, with a small embedding model that runs in this process."""

import functools
import hashlib
import importlib.util
import os
import threading
from typing import Any

from fumehood.orchestrator.api.replies import MemoryNote
from fumehood.orchestrator.service.backend.memories import Memories
from fumehood.sandbox.config import settings
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_MAX_QUERY_CHARACTERS = 2000
# Vectors are stored as little-endian floats of two bytes.
_STORED_TYPE = "<f2"
_load_lock = threading.Lock()


def is_installed() -> bool:
    """Return whether fastembed, the optional library for embeddings, is installed."""
    return importlib.util.find_spec("fastembed") is not None


@functools.cache
def _load_model(name: str) -> Any:
    """Load the embedding model with this name or in this folder, downloading it if need be."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    path = os.path.expanduser(name)
    folder = path if os.path.isdir(path) else None
    known = {model["model"].lower() for model in TextEmbedding.list_supported_models()}
    if name.lower() not in known:
        # An unknown model is taken for one of sentence-transformers, exported to ONNX.
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=0)
    return TextEmbedding(name, str(settings.home() / "models"), specific_model_path=folder)


def _embed(name: str, texts: list[str]) -> list[Any]:
    """Return a vector for each text, from the model `name`. Raises `Failure` if that fails."""
    try:
        with _load_lock:
            model = _load_model(name)
        return list(model.embed(texts, batch_size=32))
    except Exception as error:  # The hub, the tokenizer and the runtime each have their own errors.
        raise Failure(
            f"The embedding model {name} cannot be used ({one_line(str(error), 300)}). "
            "FUMEHOOD_EMBEDDINGS names another, or a folder.",
            "tool_failed",
        ) from None


def closest(
    memories: Memories, memory: str, notes: list[MemoryNote], query: str
) -> list[MemoryNote]:
    """Return the `notes` of a memory, ordered by how close in meaning they are to `query`.

    The closest comes first. Notes that have no vector yet get one, which is stored, and the vectors
    of other notes are dropped. Raises `Failure` if the model cannot be used.
    """
    import numpy

    if not notes:
        return []
    name = settings.get("FUMEHOOD_EMBEDDINGS") or _DEFAULT_MODEL
    texts = [f"{note['task']}\n{note['summary']}" for note in notes]
    keys = [hashlib.sha256(f"{name}\0{text}".encode()).hexdigest()[:24] for text in texts]
    stored = memories.vectors(memory)
    missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in stored}
    # Sorting by length makes the model's batches even.
    missing = dict(sorted(missing.items(), key=lambda pair: len(pair[1])))
    query_vector, *vectors = _embed(name, [query[:_MAX_QUERY_CHARACTERS], *missing.values()])
    packed = [vector.astype(_STORED_TYPE).tobytes() for vector in vectors]
    new = dict(zip(missing, packed, strict=True))
    memories.update_vectors(memory, new, stored.keys() - set(keys))
    stored |= new
    note_vectors = numpy.stack([numpy.frombuffer(stored[key], _STORED_TYPE) for key in keys])
    scores = note_vectors @ query_vector
    return [notes[place] for place in numpy.argsort(-scores, kind="stable")]
