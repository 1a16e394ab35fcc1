"""The process of someone else's agent. It is kept in the sandbox, and outlives a run's owner."""

import base64
import codecs
import contextlib
import signal
import threading
from collections.abc import Callable

from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.service.backend.process_service import ProcessService
from fumehood.sandbox.contract import attachments, protocol
from fumehood.sandbox.contract.attachments import AGENT_TAG, UseProcess
from fumehood.tools.result import Failure, Missing

_MAX_KEPT_CHARACTERS = 20_000
_GRACE_SECONDS = 2
_RETRY_SECONDS = 0.2
_URL = f"http://127.0.0.1:{attachments.MODEL_PORT}"
_NOT_A_KEY = "added-outside-the-sandbox"
_VARIABLES = {
    "ANTHROPIC_BASE_URL": _URL,
    "ANTHROPIC_API_KEY": _NOT_A_KEY,
    "OPENAI_BASE_URL": f"{_URL}/v1",
    "OPENAI_API_BASE": f"{_URL}/v1",
    "OPENAI_API_KEY": _NOT_A_KEY,
}
# A terminal's program takes what is between these as pasted, so a line break does not send it.
_PASTE = "\x1b[200~{}\x1b[201~"


class ProgramProcess:
    """Starts or finds a run's program, and follows it in a thread. Methods raise `Failure`."""

    def __init__(self, run: OwnedRun, show: Callable[[str], None]) -> None:
        """Take `show`, which gets the program's output as it comes."""
        self._run = run
        self._show = show
        self._processes = ProcessService(run.backend, run.id)
        self._pid = 0
        self._is_let_go = threading.Event()
        # This is set once the program has exited, or was lost with its container.
        self.is_over = threading.Event()
        self.exit_code: int | None = None
        # This has the end of what the program has printed, by the stream's name.
        self.tails = {"stdout": "", "stderr": "", "pty": ""}

    def find(self) -> bool:
        """Follow the program if an earlier owner has left it running. Return whether it has."""
        if not self._run.backend.sandboxes.get(self._run.id).token:
            return False
        try:
            self._pid = self._processes.ask(UseProcess(tag=AGENT_TAG), self._run.stop).pid
        except Missing:
            return False
        self._follow(None)
        return True

    def start(self, argv: list[str], prompt: str) -> None:
        """Start the program, with a prompt on its stdin unless it has a terminal, and follow it."""
        run = self._run
        size = run.setup.terminal
        request = protocol.StartProcess(
            argv=argv,
            env=_VARIABLES
            | {"FUMEHOOD_MODEL": run.agent.model}
            | ({"TERM": "xterm-256color"} if run.setup.terminal else {}),
            terminal=(size.rows, size.columns) if size else None,
            keeps_input=True,
            tag=AGENT_TAG,
            opens_model_port=True,
            run=run.id,
        )
        news = self._processes.start(request, run.stop)
        self._pid = news.pid
        self._take(news.decoded_output(), {})
        if news.exit_code is not None:
            self.exit_code = news.exit_code
            self.is_over.set()
            return
        self._follow(news.offset)
        if not size:
            with contextlib.suppress(Missing):  # It has ended without reading any.
                self._write(prompt, closes_input=True)

    def type_message(self, text: str) -> None:
        """Paste text into the program's terminal, and press Enter."""
        self._write(_PASTE.format(text.replace("\x1b", "")))
        self.is_over.wait(_RETRY_SECONDS)
        self._write("\r")

    def _write(self, text: str, closes_input: bool = False) -> None:
        """Write text to the program's input."""
        encoded = base64.b64encode(text.encode()).decode()
        request = UseProcess(pid=self._pid, input=encoded, closes_input=closes_input)
        self._processes.ask(request, self._run.stop)

    def end(self) -> None:
        """Ask the program to end, and kill it if it has not soon after. Never raises."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._pid and not self.is_over.is_set():
                with contextlib.suppress(Failure):
                    self._processes.ask(UseProcess(pid=self._pid, signal=number), threading.Event())
                    self.is_over.wait(_GRACE_SECONDS)

    def let_go(self) -> None:
        """Stop following the program, and leave it as it is."""
        self._is_let_go.set()

    def _follow(self, offset: int | None) -> None:
        """Start the thread that follows the program's output from an offset, or from now on."""
        threading.Thread(target=self._read, args=(offset,), name="agent", daemon=True).start()

    def _read(self, offset: int | None) -> None:
        """Read the program's output until it ends, and go on after a stream that has broken."""
        decoders: dict[str, codecs.IncrementalDecoder] = {}
        while self.exit_code is None and not self._is_let_go.is_set():
            request = UseProcess(pid=self._pid, follows=True, offset=offset)
            try:
                with self._processes.using(request, self._is_let_go) as answers:
                    for news in answers:
                        offset = news.offset
                        self._take(news.decoded_output(), decoders)
                        self.exit_code = news.exit_code
            except Missing:
                break
            except Failure:
                self._is_let_go.wait(_RETRY_SECONDS)
        self.is_over.set()

    def _take(
        self, output: list[tuple[str, bytes]], decoders: dict[str, codecs.IncrementalDecoder]
    ) -> None:
        """Show some of the program's output, and keep its end."""
        for stream, data in output:
            decoder = decoders.setdefault(stream, codecs.getincrementaldecoder("utf-8")("replace"))
            text = decoder.decode(data)
            self.tails[stream] = (self.tails[stream] + text)[-_MAX_KEPT_CHARACTERS:]
            self._show(text)
