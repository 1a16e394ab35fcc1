"""Judges whether a later version of a file has lost an edit, or has only edited it further."""

import collections
import difflib
import itertools
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from fumehood.orchestrator.project.diff.merging import content_of
from fumehood.orchestrator.project.git.command import git
from fumehood.orchestrator.project.versions import Version

# "surely" means that a part is just as it was before the edit. "perhaps" means that lines of the
# edit have given way to quite different ones. "" means that nothing of the edit is lost.
Loss = Literal["", "perhaps", "surely"]
_COMPARED_LINES = 100
_COMPARED_BYTES = 200
_MAX_ALIGNED_LINES = 20_000


def bytes_of(version: Version | None) -> bytes | None:
    """Return a file's content or a link's target, or None if the file is absent."""
    return content_of(version) if version else None


def judge(
    before: Version | None, edited: Version | None, later: Version | None, spool: Path
) -> Loss:
    """Return whether `later` lacks some of the edit from `before` to `edited`, or its new mode."""
    if before and edited and later and before.mode == later.mode != edited.mode:
        return "surely"
    if edited and later and edited.digest == later.digest:
        return ""
    if edited and later and not before:
        # A new file is still there, so all that it may have lost is some lines.
        return "perhaps" if judge_content(b"", content_of(edited), content_of(later), spool) else ""
    return judge_content(bytes_of(before), bytes_of(edited), bytes_of(later), spool)


def judge_content(
    before: bytes | None, edited: bytes | None, later: bytes | None, spool: Path
) -> Loss:
    """Return whether `later` has put back any of what was changed from `before` to `edited`.

    None stands for the file's absence. Lines that were only edited further do not count.
    """
    if edited in (before, later):
        return ""
    if later in (None, before):
        return "surely"
    if edited is None:
        return "perhaps"  # A file that was deleted is there again.
    if before is None or later is None:
        return ""
    with tempfile.TemporaryDirectory(dir=spool) as scratch:
        sides = {"later": later, "before": before, "edited": edited}
        for name, data in sides.items():
            Path(scratch, name).write_bytes(data)
        # git exits with 255, and prints nothing, if the files are not text.
        later_wins, edit_wins = (
            git(Path(scratch), "merge-file", "-p", winner, *sides, ok=(0, 255))
            for winner in ("--ours", "--theirs")
        )
    if later_wins not in (b"", later):
        return "surely"
    # Where both changed the same place, git cannot tell an edit from a replacement.
    later_side = count_lines(later_wins) - count_lines(edit_wins)
    edited_side = count_lines(edit_wins) - count_lines(later_wins)
    if later_side & (count_lines(before) - count_lines(edited)):
        return "surely"  # A line that the edit had removed is back.
    written = edited_side & (count_lines(edited) - count_lines(before))
    if not written or _has_similar_line(written, later_side):
        return ""
    return "perhaps" if later_side else "surely"


def has_dropped_lines(edited: bytes, later: bytes) -> bool:
    """Return whether `later` lacks some lines of `edited`, and has nothing in their place."""
    lines = edited.splitlines()
    later_lines = later.splitlines()
    kept = count_lines(later)
    return any(
        verb == "delete" and count_lines(b"\n".join(lines[start:end])) - kept
        for verb, start, end, _, _ in _line_edits(lines, later_lines)
    )


def has_deleted_most(
    lines: collections.Counter[bytes], edited: bytes, later: bytes, is_new_file: bool
) -> bool:
    """Return whether most of some `lines` of `edited` are gone from `later`, and not rewritten.

    A new line of `later` can be the rewriting of one line at most. Unless the file `is_new_file`,
    it must also stand in that line's place, since it may be other work on the committed text.
    """
    counted_old, counted_new = count_lines(edited), count_lines(later)
    lost = lines & (counted_old - counted_new)
    written = counted_new - counted_old
    beyond_half = lost.total() - lines.total() / 2
    if beyond_half > written.total():
        return True
    if beyond_half <= 0 or is_new_file:
        return False
    old, new = _worded_lines(edited), _worded_lines(later)
    rewritten = 0
    for verb, start, end, new_start, new_end in _line_edits(old, new):
        if verb == "replace":
            lost_here = collections.Counter(old[start:end]) & lost
            written_here = collections.Counter(new[new_start:new_end]) & written
            rewritten += min(lost_here.total(), written_here.total())
    return beyond_half > rewritten


def without_edit(before: bytes, edited: bytes, later: bytes) -> bytes:
    """Return `later` without those parts of the edit from `before` to `edited` that it still has.

    Unlike a merge by git, this also works where `later` has new lines right beside the edit.
    """
    old, middle, lines = (text.splitlines(keepends=True) for text in (before, edited, later))
    # This has the place in `later` of each line of `edited` that is still there.
    places = {
        start + offset: later_start + offset
        for verb, start, end, later_start, _ in _line_edits(middle, lines)
        if verb == "equal"
        for offset in range(end - start)
    }
    for verb, old_start, old_end, start, end in reversed(_line_edits(old, middle)):
        written = [number for number in range(start, end) if number in places]
        if verb == "equal" or (verb == "replace" and len(written) < end - start):
            continue
        for number in reversed(written):
            del lines[places[number]]
        place = places.get(start, len(lines) if start == len(middle) else None)
        removed = old[old_start:old_end]
        if place is not None and lines[max(place - len(removed), 0) : place] != removed:
            lines[place:place] = removed
    return b"".join(lines)


def _line_edits(old: list[bytes], new: list[bytes]) -> Sequence[tuple[str, int, int, int, int]]:
    """Return difflib's steps from some lines to others. Very long texts differ in one step."""
    if len(old) + len(new) > _MAX_ALIGNED_LINES:
        return [("replace", 0, len(old), 0, len(new))]
    return difflib.SequenceMatcher(None, old, new).get_opcodes()


def _worded_lines(text: bytes) -> list[bytes]:
    """Return each line of a file that has a letter or a digit, without the space around it."""
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if re.search(rb"[\w\x80-\xff]", line)]


def count_lines(text: bytes | None) -> collections.Counter[bytes]:
    """Count each line of a file that has a letter or a digit, without the space around it."""
    return collections.Counter(_worded_lines(text or b""))


def _has_similar_line(lines: Iterable[bytes], candidates: Iterable[bytes]) -> bool:
    """Return whether one of the candidates looks like an edit of one of the lines.

    Only the start of the first few of each is compared, so a large rewrite costs little.
    """
    first_lines, first_candidates = (
        [line[:_COMPARED_BYTES] for line in itertools.islice(side, _COMPARED_LINES)]
        for side in (lines, candidates)
    )
    for line in first_lines:
        is_extended = any(candidate.startswith(line) for candidate in first_candidates)
        if is_extended or difflib.get_close_matches(line, first_candidates, 1):
            return True
    return False
