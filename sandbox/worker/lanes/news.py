"""What a sandbox's readers have yet to be told, such as what was lost with a container."""

from collections.abc import Iterable
from typing import Literal, get_args

from fumehood.sandbox.contract.records import SandboxRecord
from fumehood.sandbox.worker import result_text

# The model reads the results of tools, and a program those of `exec`. They may share a sandbox,
# so each is told separately of what the sandbox has lost.
Reader = Literal["tool", "exec"]


def _without_repeats(texts: Iterable[str]) -> list[str]:
    """Return `texts` in their order, with only the first of any that are equal."""
    return list(dict.fromkeys(texts))


class UntoldNews:
    """Keeps notes until a result can carry them. Losses and the model's notes outlive a worker."""

    def __init__(self, record: SandboxRecord) -> None:
        """Start with what the sandbox's last commit left untold."""
        # For each reader, these clauses name what was lost with earlier containers.
        default_losses = [result_text.PROCESSES_LOST] if record.had_processes else []
        self._untold_losses: dict[str, list[str]] = {
            reader: record.news.get(reader, default_losses) for reader in get_args(Reader)
        }
        self._for_model = record.news.get("model", [])
        self._for_next_reader: list[str] = []
        # A reader has been told that these paths are too long for a checkpoint.
        self._reported_long_paths: list[str] = []

    def _untold_losses_with(self, losses: list[str]) -> dict[str, list[str]]:
        """Return, for each reader, the losses that it has not been told of, and then `losses`."""
        return {
            reader: _without_repeats([*untold, *losses])
            for reader, untold in self._untold_losses.items()
        }

    def to_store(self, losses_if_worker_dies: list[str]) -> dict[str, list[str]]:
        """Return what the next worker must tell each reader, should this one be lost."""
        return {**self._untold_losses_with(losses_if_worker_dies), "model": self._for_model}

    def record_losses(self, losses: list[str]) -> None:
        """Keep for every reader some clauses that each name a loss."""
        self._untold_losses = self._untold_losses_with(losses)

    def tell_next_reader(self, *notes: str) -> None:
        """Keep notes for the next result, whoever reads it."""
        self._for_next_reader += notes

    def tell_model(self, note: str) -> None:
        """Queue a note for the next tool's result, on whichever worker. The last two are kept."""
        self._for_model = [*self._for_model[-1:], note]

    def take(
        self, reader: Reader, knows_of_lost_processes: bool, long_paths: list[str]
    ) -> list[str]:
        """Return the notes that `reader` has yet to get, and count them as told.

        `long_paths` are too long to save, and are named unless they were last time. With
        `knows_of_lost_processes`, the loss of background processes is left out.
        """
        losses = self._untold_losses[reader]
        self._untold_losses[reader] = []
        if knows_of_lost_processes:
            losses = [loss for loss in losses if loss != result_text.PROCESSES_LOST]
        notes = [result_text.restore_note(losses)] if losses else []
        notes += _without_repeats(self._for_next_reader)
        self._for_next_reader = []
        named = long_paths[: result_text.MAX_LONG_PATHS_NAMED]
        new_paths = [path for path in named if path not in self._reported_long_paths]
        self._reported_long_paths = named
        notes += map(result_text.long_path_note, new_paths)
        if reader == "tool":
            notes += self._for_model
            self._for_model = []
        return notes
