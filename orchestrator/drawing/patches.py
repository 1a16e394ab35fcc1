"""Takes a patch apart into files, each with as many lines as a page can show."""

import dataclasses

# A page shows at most so many lines of a whole patch, and of one file.
_PATCH_LINES = 20_000
_FILE_LINES = 2000
_MAX_LINE_LENGTH = 2000


@dataclasses.dataclass
class ShownFile:
    """One file of a patch."""

    name: str
    added: int
    removed: int
    lines: list[str]
    # If the file is a picture, these are the data URLs of its versions, by "Before" and "After".
    pictures: dict[str, str] = dataclasses.field(default_factory=dict)


def files_of(patch: bytes) -> list[ShownFile]:
    """Return the files of a patch that git has made."""
    files = []
    room = _PATCH_LINES
    for part in f"\n{patch.decode(errors='replace')}".split("\ndiff --git ")[1:]:
        heading, _, hunks = part.removesuffix("\n").partition("\n@@")
        lines = f"@@{hunks}".replace("\r\n", "\n").split("\n") if hunks else []
        if lines:
            shown = first_lines(lines, max(min(_FILE_LINES, room), 0))
        else:  # A binary file or a change of mode has only a heading.
            shown = first_lines(heading.split("\n")[1:3], 2)
        added = sum(line.startswith("+") for line in lines)
        removed = sum(line.startswith("-") for line in lines)
        files.append(ShownFile(_file_name(heading), added, removed, shown))
        room -= len(shown)
    return files


def _file_name(heading: str) -> str:
    """Return the path in the heading of a file's diff, where git writes it as a/PATH b/PATH."""
    both = heading.partition("\n")[0]
    name = both[: len(both) // 2]
    if name.startswith('"'):  # Git quotes an unusual name, and escapes its bytes as C does.
        one_character_per_byte = name[1:-1].encode().decode("unicode_escape")
        name = one_character_per_byte.encode("latin-1").decode(errors="replace")
    return name.removeprefix("a/")


def _cut(line: str) -> str:
    """Return the start of a line, which says how much more there is if it is too long to show."""
    rest = len(line) - _MAX_LINE_LENGTH
    return f"{line[:_MAX_LINE_LENGTH]}… and {rest:,} more characters" if rest > 0 else line


def first_lines(lines: list[str], most: int) -> list[str]:
    """Return a diff's first `most` lines, each cut to length, and a line that counts the rest."""
    shown = [_cut(line) for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"@@ {len(lines) - most:,} more lines are left out")
    return shown
