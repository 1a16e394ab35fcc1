"""The program that starts a Jupyter kernel in the sandbox, and runs the `python` tool's cells.

Each line of stdin is a JSON object with the "code" of a cell, and the path of a FIFO for its
"output". Text goes there as it comes. Once the cell is over, one line of JSON goes to descriptor 3,
which is a `CellAnswer`. SIGINT interrupts the cell. The program ends with its kernel, and with the
same exit code.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
from typing import IO, Any, Protocol, TypedDict

from fumehood.tools.in_sandbox import image_files, notebooks

_ANSWER_FD = 3
_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_MAX_PICTURE_CHARACTERS = 6 << 20
_MAX_RESULT_CHARACTERS = 1 << 20
_MAX_EXCEPTION_CHARACTERS = 4000
_PIPE_SIZE = 1 << 16
# Signals are acted on, and a kernel that is starting is asked again, this often.
_POLL_MILLISECONDS = 50
# A shell reports death by a signal as this exit code plus the signal's number.
_SIGNAL_EXIT_BASE = 128

_KERNEL_OPTIONS = (
    "--HistoryManager.enabled=False",
    "--InteractiveShell.xmode=Plain",
    # The kernel would forward what programs write too late, so that is read from a pipe instead.
    "--IPKernelApp.capture_fd_output=False",
    "--IPKernelApp.log_level=ERROR",
)
# The kernel runs this first. Packages that pip installs later can then be imported at once, and
# `sys.stdout` can be handed to a child process.
_PREPARATION = """
import importlib, os, site, sys

def find_new_packages(_):
    if site.ENABLE_USER_SITE and os.path.isdir(site.USER_SITE) and site.USER_SITE not in sys.path:
        first = min(sys.path.index(path) for path in site.getsitepackages() if path in sys.path)
        sys.path.insert(first, site.USER_SITE)
        site.addsitedir(site.USER_SITE)
    importlib.invalidate_caches()

sys.modules["IPython"].get_ipython().events.register("pre_run_cell", find_new_packages)
sys.stdout.fileno = lambda: 1
sys.stderr.fileno = lambda: 2
"""


class CellAnswer(TypedDict, total=False):
    """What a cell gave, other than its text."""

    # This is the text of the cell's last expression.
    value: str
    # Each value that was shown is here by its media types, other than those of pictures.
    results: list[dict[str, Any]]
    # These are the pictures, in base64.
    images: list[str]
    # This has the "name" and the "message" of what the cell raised.
    exception: dict[str, str]


class CellOutput(Protocol):
    """Takes all that one cell gives."""

    def write(self, data: bytes) -> None:
        """Take what a child process or some C code has printed."""

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Take one message of the kernel, which is of this `kind`."""


class _Cell:
    """Collects what one cell prints, shows and raises."""

    def __init__(self, output: IO[bytes]) -> None:
        """Begin with nothing. Text is written to `output`."""
        self.answer = CellAnswer(results=[], images=[])
        self._output = output
        self._is_at_line_start = True
        self._room_for_results = _MAX_RESULT_CHARACTERS
        self._room_for_pictures = _MAX_PICTURE_CHARACTERS

    def write(self, data: bytes) -> None:
        """Add bytes to the cell's output."""
        if data:
            self._output.write(data)
            self._output.flush()
            self._is_at_line_start = data.endswith(b"\n")

    def _write_lines(self, text: str) -> None:
        """Add a text to the cell's output, on lines of its own."""
        opening = "" if self._is_at_line_start else "\n"
        self.write(f"{opening}{text.rstrip()}\n".encode(errors="replace"))

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Take in one message of the kernel, which is of this `kind`."""
        if kind == "stream":
            self.write(content["text"].encode(errors="replace"))
        elif kind in ("execute_result", "display_data", "error"):
            pictures: list[str] = []
            self._write_lines(notebooks.output_text({**content, "output_type": kind}, pictures))
            for picture in pictures:
                self._keep_picture(picture)
            if kind == "error":
                message = content["evalue"][:_MAX_EXCEPTION_CHARACTERS]
                self.answer["exception"] = {"name": content["ename"], "message": message}
            else:
                self._keep_result(content["data"], is_value=kind == "execute_result")

    def _keep_picture(self, picture: str) -> None:
        """Add a picture to the answer, or say in the output that there is no room for it."""
        images = self.answer["images"]
        if len(images) < image_files.MAX_PER_RESULT and len(picture) <= self._room_for_pictures:
            self._room_for_pictures -= len(picture)
            images.append(picture)
        else:
            limit = f"{image_files.MAX_PER_RESULT} pictures and 6 MiB"
            self._write_lines(f"[That picture was left out: a result holds {limit}.]")

    def _keep_result(self, bundle: dict[str, Any], is_value: bool) -> None:
        """Add a value, which is in several media types, to the answer if there is room."""
        kept = {kind: data for kind, data in bundle.items() if kind not in notebooks.PICTURE_TYPES}
        size = len(json.dumps(kept))
        if size <= self._room_for_results:
            self._room_for_results -= size
            self.answer["results"].append(kept)
            if is_value:
                self.answer["value"] = kept.get("text/plain", "")


class Kernel:
    """An ipykernel in a child process, which is reached over sockets in a private folder."""

    def __init__(self, folder: str) -> None:
        """Start the kernel, with its sockets and settings in `folder`, and connect to it."""
        if not importlib.util.find_spec("ipykernel"):
            sys.exit(
                f"{sys.executable} has no ipykernel. Add it with `--with ipykernel`, or install it "
                "in the environment that is active."
            )
        self._unread_input = bytearray()
        self._wants_interrupt = False
        signal.signal(signal.SIGINT, self._note_interrupt)
        key = secrets.token_hex()
        self._process = _start_kernel(folder, key)
        signal.signal(signal.SIGCHLD, self._exit_if_ended)
        assert self._process.stdout
        # What the kernel's child processes and its C code print comes through this pipe.
        self._pipe = self._process.stdout.fileno()
        os.set_blocking(self._pipe, False)

        # These imports are slow, so they are done while the kernel starts.
        import zmq
        from jupyter_client.session import Session

        self._session = Session(key=key.encode())
        context = zmq.Context()
        # By default, messages are dropped once too many wait.
        context.setsockopt(zmq.RCVHWM, 0)
        context.setsockopt(zmq.RECONNECT_IVL, 10)
        self._shell = context.socket(zmq.DEALER)
        self._iopub = context.socket(zmq.SUB)
        self._iopub.subscribe(b"")
        self._shell.connect(f"ipc://{folder}/socket-{_port_of('shell')}")
        self._iopub.connect(f"ipc://{folder}/socket-{_port_of('iopub')}")
        self._poller = zmq.Poller()
        for source in (self._shell, self._iopub, self._pipe):
            self._poller.register(source, zmq.POLLIN)
        self._is_prepared = False

    def _note_interrupt(self, *_: object) -> None:
        """Remember that the cell is to be interrupted."""
        self._wants_interrupt = True

    def _exit_if_ended(self, *_: object) -> None:
        """End this program, with the kernel's last words and its exit code, if it has ended."""
        code = self._process.poll()
        if code is not None:
            with contextlib.suppress(OSError):
                os.write(2, os.read(self._pipe, _PIPE_SIZE))
            os._exit(_SIGNAL_EXIT_BASE - code if code < 0 else code)

    def _read_pipe(self) -> bytes:
        """Return what waits in the pipe of the kernel's output, which may be nothing."""
        try:
            data = os.read(self._pipe, _PIPE_SIZE)
        except BlockingIOError:
            return b""
        if not data:  # Every writer has closed the pipe.
            with contextlib.suppress(KeyError):
                self._poller.unregister(self._pipe)
        return data

    def _next_message(self, cell: CellOutput | None, milliseconds: int | None) -> Any:
        """Wait for the kernel, and return its next message of output or status, or else None.

        What comes through the pipe meanwhile is given to the `cell`, if there is one.
        """
        ready = dict(self._poller.poll(milliseconds))
        if self._shell in ready:  # The replies only repeat what the other socket says.
            self._shell.recv_multipart()
        if self._pipe in ready:
            printed = self._read_pipe()
            if cell:
                cell.write(printed)
        return self._session.recv(self._iopub)[1] if self._iopub in ready else None

    def wait_for_line(self) -> bytes:
        """Return the next line of stdin. What threads and processes print till then is dropped."""
        stdin = sys.stdin.fileno()
        self._poller.register(stdin, select.POLLIN)
        data = bytes(self._unread_input)
        while b"\n" not in data:
            while stdin not in dict(self._poller.poll()):
                self._next_message(None, 0)
            data = os.read(stdin, _PIPE_SIZE)
            if not data:
                return b""
            self._unread_input += data
        self._poller.unregister(stdin)
        if self._is_prepared:  # Such an interrupt came too late for the last cell.
            self._wants_interrupt = False
        line, _, self._unread_input = self._unread_input.partition(b"\n")
        return bytes(line)

    def _prepare(self) -> None:
        """Wait until the kernel's messages arrive, and have it run `_PREPARATION`."""
        self._exit_if_ended()
        while True:
            self._session.send(self._shell, "kernel_info_request")
            if self._iopub.poll(_POLL_MILLISECONDS):
                break
        self._is_prepared = True
        self.run_unseen(_PREPARATION)
        self._read_pipe()

    def run_unseen(self, code: str) -> None:
        """Have the kernel run some code before the next cell, apart from the cells' variables."""
        if not self._is_prepared:
            self._prepare()
        self._send_code(f"exec({code!r}, {{}})", is_silent=True)

    def _send_code(self, code: str, is_silent: bool) -> Any:
        """Ask the kernel to run some code, and return the id of that request."""
        request = {"code": code, "silent": is_silent, "allow_stdin": False, "stop_on_error": False}
        return self._session.send(self._shell, "execute_request", request)["header"]["msg_id"]

    def run(self, code: str, cell: CellOutput) -> None:
        """Run some code, and give all that it prints, shows and raises to the `cell`."""
        if not self._is_prepared:
            self._prepare()
        if self._wants_interrupt:
            return
        request_id = self._send_code(code, is_silent=False)
        has_begun = False
        while True:
            message = self._next_message(cell, _POLL_MILLISECONDS)
            # An idle kernel ignores an interrupt, so that waits until the cell has begun.
            if self._wants_interrupt and has_begun:
                self._wants_interrupt = False
                os.killpg(self._process.pid, signal.SIGINT)
            if not message or message["parent_header"].get("msg_id") != request_id:
                continue
            if message["content"].get("execution_state") == "idle":
                cell.write(self._read_pipe())
                return
            has_begun = has_begun or message["msg_type"] == "execute_input"
            cell.take(message["msg_type"], message["content"])


def _port_of(channel: str) -> int:
    """Return the number that ends the name of the socket for one of the kernel's channels."""
    return _CHANNELS.index(channel) + 1


def _start_kernel(folder: str, key: str) -> subprocess.Popen[bytes]:
    """Start ipykernel in a process group of its own, and return it. `key` signs its messages."""
    connection: dict[str, Any] = {f"{name}_port": _port_of(name) for name in _CHANNELS}
    connection.update(transport="ipc", ip=f"{folder}/socket", key=key)
    with open(f"{folder}/connection.json", "w") as file:
        json.dump(connection, file)
    command = [sys.executable, "-Xfrozen_modules=off", "-m", "ipykernel_launcher", "-f", file.name]
    return subprocess.Popen(
        [*command, f"--ipython-dir={folder}", *_KERNEL_OPTIONS],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # With this variable, the kernel prints no advice on how to connect to it.
        env={**os.environ, "JPY_PARENT_PID": str(os.getpid())},
        start_new_session=True,
    )


def main() -> None:
    """Start a kernel, with its files beside this program, and run cells until stdin ends."""
    kernel = Kernel(tempfile.mkdtemp(prefix="kernel-", dir=os.path.dirname(sys.argv[0])))
    with open(_ANSWER_FD, "w") as answers:
        while line := kernel.wait_for_line():
            request = json.loads(line)
            with open(request["output"], "wb") as output:
                cell = _Cell(output)
                kernel.run(request["code"], cell)
            print(json.dumps(cell.answer), file=answers, flush=True)
