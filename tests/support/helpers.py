import base64
import contextlib
import io
import os
import pty
import select
import subprocess
import termios
import time
import zipfile
from pathlib import Path

from fumehood.orchestrator.runs.run_state import RunState
from fumehood.sandbox.container import lockdown
from tests.support.fleet import FUMEHOOD

ROOT = Path(__file__).parents[2]
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def sh(box, command, code=None, timeout=None):
    """Run a command, check its error code, and return what the model would get."""
    result = box.call("bash", {"command": command}, timeout)
    assert (result.error and result.error.code) == code, result.content
    return result.content


def state_of(run):
    """Return all that a run's journal adds up to, which is more than its details show."""
    return RunState(list(run.events(follow=False)))


def host(command, cwd):
    identity = "export GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@example.com"
    done = subprocess.run(
        ["bash", "-ec", f"{identity}\n{command}"], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tree(folder):
    """All that a folder holds, outside .git."""
    return {
        str(path.relative_to(folder)): str(path.readlink())
        if path.is_symlink()
        else (path.read_bytes(), bool(path.stat().st_mode & 0o100))
        for path in folder.rglob("*")
        if ".git" not in path.parts and (path.is_symlink() or path.is_file())
    }


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, *arguments, cwd=None, env=None):
        self._fd, theirs = pty.openpty()
        self.resize(30, 100)
        self.at_first = self.settings()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", FUMEHOOD, *map(str, arguments)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=cwd,
            env=(env or os.environ) | {"TERM": "xterm-256color"},
        )
        os.close(theirs)
        self.screen, self._seen = b"", 0

    def settings(self):
        return termios.tcgetattr(self._fd)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._fd, (rows, columns))

    def _read(self):
        assert select.select([self._fd], [], [], 90)[0], f"it is silent after {self.screen[-900:]}"
        self.screen += (data := os.read(self._fd, 65536))
        if b"\x1b[6n" in data:  # a line editor asks where the cursor is
            self.type(b"\x1b[1;1R")
        return data

    def expect(self, words):
        """Wait for them, after those that were last waited for."""
        deadline = time.monotonic() + 90
        while (at := self.screen.find(words, self._seen)) < 0:
            assert time.monotonic() < deadline, f"no {words} in {self.screen[self._seen :][-900:]}"
            try:
                self._read()
            except OSError:
                raise AssertionError(f"it ended with no {words}: {self.screen[-900:]}") from None
        self._seen = at + len(words)

    def drain_until(self, condition):
        """Keep reading, so that the command is not held up, until something else is so."""
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, f"still not so after {self.screen[-900:]}"
            if select.select([self._fd], [], [], 0.1)[0]:
                self._read()

    def type(self, keys):
        os.write(self._fd, keys)

    def finish(self):
        with contextlib.suppress(OSError):  # the terminal's way of saying that it has closed
            while self._read():
                pass
        self.at_last = self.settings()
        os.close(self._fd)
        return self.process.wait()


def wheel(folder, name, code, metadata=""):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as archive:
        info = f"{name}-1.0.dist-info"
        archive.writestr(f"{name}.py", code)
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{metadata}"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")


def derived(engine, tag, steps):
    dockerfile = f"FROM {os.environ['FUMEHOOD_IMAGE']}\nUSER 0\n{steps}\n"
    engine.images.build(
        fileobj=io.BytesIO(dockerfile.encode()), tag=tag, network_mode="none", rm=True
    )
    return tag


def dialect(engine):
    return lockdown.dialect(engine.info(), None)
