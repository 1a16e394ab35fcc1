"""Prints a run's events, one at a time."""

from typing import assert_never

from fumehood.orchestrator.agents.toolbox import summary
from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.replies import OpenCall
from fumehood.orchestrator.cli.render import terminal
from fumehood.orchestrator.cli.render.terminal import styled
from fumehood.orchestrator.drawing import edits
from fumehood.tools.result import NO_OUTPUT, Result
from fumehood.tools.text import one_line, printable, readable

# A long result is shown by so many of its first and last lines.
_HEAD_LINES = 2
_TAIL_LINES = 6
_MAX_LIVE_LINES = 200
_MAX_EDIT_LINES = 30
_MAX_REVIEW_LINES = 40
_MAX_WIDTH = 300
# Of a line of live output that has not ended yet, so many of the last characters are kept.
_MAX_UNFINISHED_LENGTH = 2000
_MARGIN = "  │ "


class Display:
    """Prints a run's events as they come, as progress on stderr.

    If it `is_transcript`, it prints to stdout instead and cuts no result short. If it
    `leaves_answer`, it does not print the model's last words, unless they are streamed. If it
    `is_chat`, its advice names the chat's commands and not flags.
    """

    def __init__(
        self,
        run_id: str,
        is_transcript: bool = False,
        leaves_answer: bool = False,
        is_chat: bool = False,
    ) -> None:
        self._is_chat = is_chat
        self._run_id = run_id
        self._is_transcript = is_transcript
        self._leaves_answer = leaves_answer
        self.has_shown_answer = False
        # These describe the reply that is coming.
        self._streamed_text = ""
        self._has_shown_thinking = False
        # These are the calls of this turn that have no result yet, and the state of the first.
        self._open_calls: list[OpenCall] = []
        self._is_call_announced = False
        self._unfinished_output = ""
        self._live_lines = 0

    def show(self, event: events.Event | events.LiveEvent) -> None:
        """Print one event, of any type."""
        match event["type"]:
            case "start":
                self._show_start(event)
            case "user":
                if self._is_transcript or event.get("mail") == "note":
                    self._say(styled(f"> {event['text']}", fg="magenta"))
            case "text":
                self._stream_text(event["offset"], event["text"])
            case "thinking":
                self._stream_thinking(event["text"])
            case "note":
                self._say(styled("the model was warned that it repeats a call", fg="yellow"))
            case "child":
                self._show_child(event)
            case "review":
                self._show_review(event)
            case "handoff":
                self._say(styled(f"{event['agent']} takes over · {event['model']}", bold=True))
            case "undo":
                self._say(styled("the last message was taken back", dim=True))
            case "redo":
                self._say(styled("what was taken back is there again", dim=True))
            case "progress":
                self._say(styled(event["text"], dim=True))
            case "spent":
                if "text" in event:
                    self._say(styled(f"  aside: {one_line(event['text'], _MAX_WIDTH)}", dim=True))
                    return
                self._streamed_text = ""
                if event["why"] not in ("summary", "stopped", "child"):
                    warning = f"the model gave no usable reply: {event['why']}"
                    self._say(styled(warning, fg="yellow"))
            case "compact":
                self._say(styled("the context was compacted", dim=True))
            case "turn":
                self._show_turn(event)
            case "output":
                self._show_live_output(event["text"])
            case "result":
                self._show_result(Result.from_json(event))
            case "checking":
                self.expect([OpenCall("check", {"command": event["command"]})])
            case "check":
                self.expect([OpenCall("check", {"command": event["command"]})])
                self._show_result(Result.from_json(event))
            case "approval":
                terminal.print_call_to_approve(event["tool"], event["input"])
            case "decision":
                verdict = "approved" if event["approved"] else "denied"
                decider = f" by {event['by']}" if "by" in event else ""
                self._say(styled(f"  {verdict}{decider}", dim=True))
            case "saved":
                terminal.print_blocked_hosts(event.get("network", []), "  ", self._is_chat)
                if self._is_transcript and event.get("output"):
                    self._show_in_margin(event["output"].split("\n"))
            case "resumed" | "end":
                pass
            case _:
                assert_never(event)

    def expect(self, calls: list[OpenCall]) -> None:
        """Note the calls whose results come next, and print the heading of the first."""
        self._open_calls = calls
        self._announce_next_call()

    def _say(self, *parts: str) -> None:
        """Print a line whose parts came from `styled`."""
        terminal.say(*parts, err=not self._is_transcript)

    def _stream(self, text: str) -> None:
        """Print text that is safe to print, without ending its line."""
        terminal.screen.stream(text, err=not self._is_transcript)

    def _show_start(self, event: events.Start) -> None:
        """Print the run's id, its model and the hosts that it may reach."""
        hosts = event["policy"]["allow"]
        network = f"network: {', '.join(hosts)}" if hosts else "no network"
        facts = filter(None, (event.get("program"), event["model"], network))
        self._say(
            styled(f"run {self._run_id}", bold=True), styled(f" · {' · '.join(facts)}", dim=True)
        )
        if name := event.get("instructions"):
            self._say(styled(f"the model gets the project's instructions from {name}", dim=True))

    def _show_child(self, event: events.ChildStarted) -> None:
        """Print that a sub-agent or the reviewer has begun."""
        line = f"  {event['run']} is {event['agent']}"
        if event["call"]:
            line += f": {one_line(event['task'], 70)}"
        else:
            self._say("\n", styled("▸ review", fg="cyan", bold=True))
        self._say(styled(line, dim=True))

    def _show_review(self, event: events.Review) -> None:
        """Print the end of the reviewer's answer, and its verdict."""
        self._show_in_margin(event["text"].split("\n")[-_MAX_REVIEW_LINES:])
        if event["passed"]:
            self._say(styled("  the review passed", fg="green"))
        else:
            self._say(styled("  the review did not pass", fg="red"))

    def _stream_thinking(self, text: str) -> None:
        """Print a piece of the model's thinking. The first one starts a new paragraph."""
        if self._has_shown_thinking:
            self._stream(styled(text, dim=True))
        elif text.strip():
            self._stream(styled(f"\n{text.lstrip()}", dim=True))
            self._has_shown_thinking = True

    def _stream_text(self, offset: int, text: str) -> None:
        """Print a piece of the model's reply, if the `offset` characters before it were printed."""
        if offset != len(self._streamed_text):
            return  # A piece was missed, so the rest is printed with the whole turn.
        has_begun = bool(self._streamed_text.strip())
        self._streamed_text += text
        if has_begun:
            self._stream(printable(text))
        elif text.strip():
            terminal.screen.end_line()
            self._stream(printable(f"\n{text.lstrip()}"))

    def _show_turn(self, event: events.Turn) -> None:
        """Print what is left of a reply after its streamed part, and announce its first call."""
        blocks = event["content"]
        tool_uses = [block for block in blocks if block["type"] == "tool_use"]
        calls = [OpenCall(block["name"], block["input"]) for block in tool_uses]
        words = "".join(block["text"] for block in blocks if block["type"] == "text").strip()
        streamed = self._streamed_text.strip()
        self._streamed_text = ""
        self._has_shown_thinking = False
        self.has_shown_answer = bool(streamed) and words.startswith(streamed)
        if self.has_shown_answer:
            self._stream(printable(words[len(streamed) :]))
        elif words and (calls or not self._leaves_answer):
            self._say("\n", styled(words))
        terminal.screen.end_line()
        self.expect(calls)

    def _announce_next_call(self) -> None:
        """Print the heading of the first call that has no result, unless it has been printed."""
        if self._open_calls and not self._is_call_announced:
            call = self._open_calls[0]
            self._say(
                styled(f"▸ {one_line(call.tool, 64)}", fg="cyan", bold=True),
                styled(f" {summary(call.input, 100)}"),
            )
            self._is_call_announced = True

    def _show_live_output(self, text: str) -> None:
        """Print the whole lines of a running call's output. Of a flood, print only samples."""
        *lines, unfinished = (self._unfinished_output + text).split("\n")
        self._unfinished_output = unfinished[-_MAX_UNFINISHED_LENGTH:]
        for number, line in enumerate(lines, 1):
            self._live_lines += 1
            if self._live_lines <= _MAX_LIVE_LINES or number == len(lines):
                self._show_in_margin([readable(line)])

    def _show_in_margin(self, lines: list[str]) -> None:
        """Print lines of output, cut to length. It is one write, as a transcript has very many."""
        cut = (line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]}…" for line in lines)
        if lines:
            self._say(styled("\n".join(_MARGIN + line for line in cut), dim=True))

    def _show_result(self, result: Result) -> None:
        """Print what a call did and whether it succeeded, and then announce the next call."""
        self._show_body(result)
        terminal.print_blocked_hosts(result.network, "  ", self._is_chat)
        if error := result.error:
            mark = styled(f"  ✗ {error.code}: {one_line(error.message, _MAX_WIDTH)}", fg="red")
        else:
            mark = styled("  ✓", fg="green")
        self._say(mark, styled(f" ({result.seconds:.2f} s)", dim=True))
        self._is_call_announced = False
        self._unfinished_output = ""
        self._live_lines = 0
        self.expect(self._open_calls[1:])

    def _show_body(self, result: Result) -> None:
        """Print a call's edit as a diff, or else whatever of its output was not shown live."""
        call = next(iter(self._open_calls), None)
        edit = edits.diff_lines(call.tool, call.input) if call else []
        if edit and not result.error:
            self._show_edit(edit)
        elif self._unfinished_output:
            self._show_in_margin([readable(self._unfinished_output)])
        elif not self._live_lines:
            self._show_in_margin(self._output_lines(result))

    def _show_edit(self, lines: list[str]) -> None:
        """Print the lines of a diff in colour. Outside a transcript, print only the first ones."""
        left_out = len(lines) - _MAX_EDIT_LINES
        if left_out > 0 and not self._is_transcript:
            lines = [*lines[:_MAX_EDIT_LINES], f"@@ {left_out:,} more lines"]
        self._say("\n".join(terminal.diff_line(line[:_MAX_WIDTH], _MARGIN) for line in lines))

    def _output_lines(self, result: Result) -> list[str]:
        """Return the lines of a result's text to print. Its error gets a line of its own later."""
        text = result.text
        if result.error:
            text = text.replace(f"[{result.error.message}]", "").removeprefix(result.error.message)
        lines = [line for line in text.rstrip().split("\n") if line and line != NO_OUTPUT]
        left_out = len(lines) - _HEAD_LINES - _TAIL_LINES
        if left_out > 1 and not self._is_transcript:
            lines[_HEAD_LINES:-_TAIL_LINES] = [f"… {left_out} more lines"]
        return lines
