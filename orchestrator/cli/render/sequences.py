"""Lets a sandbox draw on the user's terminal, and do nothing else with it.

Only known escape sequences pass. So none sets the clipboard or the title, prints, moves the window,
clears the scrollback, or has the terminal type text of the sandbox's choosing.
"""

import codecs
import re

# A program switches one of the terminal's private modes on with `ESC [ ? number h`, and off with
# `ESC [ ? number l`. These are the numbers that may pass.
_CURSOR_KEYS_MODE = 1
_ORIGIN_MODE = 6
_WRAP_MODE = 7
_BLINK_CURSOR_MODE = 12
_SHOW_CURSOR_MODE = 25
_FOCUS_EVENTS_MODE = 1004
_SAVE_CURSOR_MODE = 1048
_BRACKETED_PASTE_MODE = 2004
_SYNCHRONIZED_OUTPUT_MODE = 2026
_MOUSE_MODES = {1000, 1002, 1003, 1006}
_ALTERNATE_SCREEN_MODES = {47, 1047, 1049}
_ALLOWED_MODES = {
    _CURSOR_KEYS_MODE,
    _ORIGIN_MODE,
    _WRAP_MODE,
    _BLINK_CURSOR_MODE,
    _SHOW_CURSOR_MODE,
    _FOCUS_EVENTS_MODE,
    _SAVE_CURSOR_MODE,
    _BRACKETED_PASTE_MODE,
    _SYNCHRONIZED_OUTPUT_MODE,
    *_MOUSE_MODES,
    *_ALTERNATE_SCREEN_MODES,
}
_MODES_ON_BY_DEFAULT = {_WRAP_MODE, _SHOW_CURSOR_MODE}

# This pattern matches the next piece of output, whatever that is. Its named groups say what kind.
_TOKEN = re.compile(
    # Text passes, with the control characters from the bell to "shift in".
    r"(?P<text>[^\x00-\x06\x10-\x1f\x7f-\x9f]+)"
    # A switch of private modes passes only for the allowed modes.
    r"|\x1b\[\?(?P<modes>[0-9;]{1,60})(?P<switch>[hl])"
    # Safe sequences pass. They move the cursor, edit, scroll, set colours, erase, switch insert
    # mode, and ask for the terminal's status or the cursor's position.
    r"|(?P<safe>\x1b(?:\[[0-9;:]{0,60}[@A-IL-MPSTXZ`abdefgmrsu]|\[[012]?[JK]|\[4[hl]|\[[56]n"
    # They also ask for the terminal's type, shape the cursor, do a soft reset, save and restore the
    # cursor, move by a line, set a tab stop, switch the keypad, and choose a character set.
    r"|\[[>]?0?c|\[[0-6]? q|\[!p|[78DEHM=>]|[()][0AB]))"
    # A control string, such as a title or a clipboard write, is dropped from here to its end.
    r"|(?P<string>\x1b[\]PX^_k])"
    # A sequence that is cut off by the end of the input waits for the rest.
    r"|(?P<unfinished>\x1b(?:\[[0-?]{0,200}[ -/]{0,9}|[ -/]{0,9})\Z)"
    # Any other sequence or character is dropped.
    r"|\x1b\[[0-?]*[ -/]*[@-~]?|\x1b[ -/]*[0-~]?|(?s:.)"
)
# A control string ends with a BEL or an ST, or just before a CAN, a SUB, an ESC or a newline.
_CONTROL_STRING_END = re.compile(r"\x07|\x9c|(?=[\x18\x1a\x1b\n])")

# Resetting the scrolling region moves the cursor, so the cursor is saved first and restored after.
_RESET_SCROLLING_REGION = "\x1b7\x1b[r\x1b8"
_RESET_COLOURS = "\x1b[0m"
_RESET_INSERT_MODE = "\x1b[4l"
_RESET_CURSOR_SHAPE = "\x1b[0 q"
_RESET_CHARACTER_SET = "\x1b(B\x0f"
_RESET_KEYPAD = "\x1b>"


class EscapeSequenceFilter:
    """Removes every escape sequence that is not known to be safe from a sandbox's terminal output.

    The output may be fed in pieces that are cut anywhere, even inside a character or a sequence.
    """

    def __init__(self) -> None:
        """Start outside any sequence, with all of the terminal's modes at their defaults."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished_sequence = ""
        self._is_in_control_string = False
        # These are the private modes that the output has switched away from their defaults.
        self._changed_modes: set[int] = set()

    def feed(self, data: bytes) -> str:
        """Take the next piece of the sandbox's output, and return what is safe to print of it.

        A character or a sequence that the piece leaves unfinished is kept for the next call.
        """
        text = self._unfinished_sequence + self._decoder.decode(data)
        self._unfinished_sequence = ""
        kept = []
        position = 0
        while position < len(text):
            if self._is_in_control_string:
                end = _CONTROL_STRING_END.search(text, position)
                if not end:
                    break
                self._is_in_control_string = False
                position = end.end()
                continue
            token = _TOKEN.match(text, position)
            assert token
            position = token.end()
            if token["text"] or token["safe"]:
                kept.append(token[0])
            elif token["modes"]:
                kept.append(self._switch_modes(token["modes"], turn_on=token["switch"] == "h"))
            elif token["string"]:
                self._is_in_control_string = True
            elif token["unfinished"]:
                self._unfinished_sequence = token[0]
        return "".join(kept)

    def _switch_modes(self, numbers: str, turn_on: bool) -> str:
        """Return the sequences that switch those private modes in `numbers` that are allowed.

        `numbers` is a list such as "1049;25". Each change is recorded, so that `reset` can undo it.
        """
        requested = [int(number) for number in numbers.split(";") if number]
        allowed = [mode for mode in requested if mode in _ALLOWED_MODES]
        for mode in allowed:
            is_on_by_default = mode in _MODES_ON_BY_DEFAULT
            if turn_on == is_on_by_default:
                self._changed_modes.discard(mode)
            else:
                self._changed_modes.add(mode)
        return "".join(_mode_sequence(mode, turn_on) for mode in allowed)

    def reset(self) -> str:
        """Return the sequences that undo every change to the terminal's settings that has passed.

        The text that has passed is not erased.
        """
        # The alternate screen is left first, so that the other resets apply to the main screen.
        modes = sorted(self._changed_modes, key=lambda mode: mode not in _ALTERNATE_SCREEN_MODES)
        mode_resets = [_mode_sequence(mode, turn_on=mode in _MODES_ON_BY_DEFAULT) for mode in modes]
        other_resets = [
            _RESET_SCROLLING_REGION,
            _RESET_COLOURS,
            _RESET_INSERT_MODE,
            _RESET_CURSOR_SHAPE,
            _RESET_CHARACTER_SET,
            _RESET_KEYPAD,
        ]
        return "".join(mode_resets + other_resets)


def _mode_sequence(mode: int, turn_on: bool) -> str:
    """Return the escape sequence that switches one of a terminal's private modes on or off."""
    letter = "h" if turn_on else "l"
    return f"\x1b[?{mode}{letter}"
