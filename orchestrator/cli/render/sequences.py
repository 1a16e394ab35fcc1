"""Lets a sandbox draw on the user's terminal, and do nothing else with it.

Only known sequences pass. So none sets the clipboard or the title, prints, moves the window, clears
the scrollback, or has the terminal type text of the sandbox's choosing.
"""

import codecs
import re

# Cursor keys, origin, wrapping, the cursor, other screens, the mouse, focus, pasting and batching
_MODES = {1, 6, 7, 12, 25, 47, 1000, 1002, 1003, 1004, 1006, 1047, 1048, 1049, 2004, 2026}
_ON_BY_DEFAULT, _OTHER_SCREENS = {7, 25}, {47, 1047, 1049}
_TOKEN = re.compile(
    r"(?P<text>[^\x00-\x06\x10-\x1f\x7f-\x9f]+)"
    r"|\x1b\[\?(?P<modes>[0-9;]{1,60})(?P<switch>[hl])"
    r"|(?P<safe>\x1b(?:\[[0-9;:]{0,60}[@A-IL-MPSTXZ`abdefgmrsu]|\[[012]?[JK]|\[4[hl]|\[[56]n"
    r"|\[[>]?0?c|\[[0-6]? q|\[!p|[78DEHM=>]|[()][0AB]))"
    r"|(?P<string>\x1b[\]PX^_k])"
    r"|(?P<unfinished>\x1b(?:\[[0-?]{0,200}[ -/]{0,9}|[ -/]{0,9})\Z)"
    r"|\x1b\[[0-?]*[ -/]*[@-~]?|\x1b[ -/]*[0-~]?|(?s:.)"
)
_STRING_END = re.compile(r"\x07|\x9c|(?=[\x18\x1a\x1b\n])")


class Filter:
    """Takes a terminal's output in pieces, wherever those are cut."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished, self._is_in_string = "", False
        self._changed: set[int] = set()  # modes

    def feed(self, data: bytes) -> str:
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        kept, at = [], 0
        while at < len(text):
            if self._is_in_string:
                end = _STRING_END.search(text, at)
                at, self._is_in_string = end.end() if end else len(text), not end
                continue
            token = _TOKEN.match(text, at)
            assert token
            at = token.end()
            if token["modes"]:
                kept.append(self._switch(token["modes"], token["switch"]))
            kept.append(token["text"] or token["safe"] or "")
            self._is_in_string, self._unfinished = bool(token["string"]), token["unfinished"] or ""
        return "".join(kept)

    def _switch(self, numbers: str, switch: str) -> str:
        modes = [mode for mode in map(int, filter(None, numbers.split(";"))) if mode in _MODES]
        for mode in modes:
            is_default = (switch == "h") == (mode in _ON_BY_DEFAULT)
            (self._changed.discard if is_default else self._changed.add)(mode)
        return "".join(f"\x1b[?{mode}{switch}" for mode in modes)

    def reset(self) -> str:
        """What undoes all that has passed, other than the text."""
        order = sorted(self._changed, key=lambda mode: mode not in _OTHER_SCREENS)
        modes = "".join(f"\x1b[?{mode}{'h' if mode in _ON_BY_DEFAULT else 'l'}" for mode in order)
        # Resetting the scrolling region moves the cursor, so that is saved around it.
        return f"{modes}\x1b7\x1b[r\x1b8\x1b[0m\x1b[4l\x1b[0 q\x1b(B\x0f\x1b>"
