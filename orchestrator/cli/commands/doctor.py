"""Proves each limit by trying to break it in a small live sandbox."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

import click

from fumehood.orchestrator.cli import common, json_flag
from fumehood.orchestrator.cli.common import command
from fumehood.orchestrator.cli.render import terminal
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Json

if TYPE_CHECKING:
    from fumehood.orchestrator.client.client import Client

COMMANDS: list[click.Command] = []
_SMALL_LIMITS: Json = {"memory": "128m", "disk": "32m", "pids": 48, "cpus": 0.5}

_FORK_UNTIL_REFUSED = """
import os, time
count = 0
try:
    while count < 200:
        if not os.fork():
            time.sleep(0.5)
            os._exit(0)
        count += 1
except OSError:
    print("refused")
for _ in range(count):
    os.wait()
"""
# gVisor's clock of CPU time runs on while it is throttled, so this counts the pauses instead.
# On a busy host they are shorter than a millisecond.
_SPIN_THE_CPU = """
import time
start = last = time.monotonic()
paused = 0
while last - start < 1.5:
    step = time.monotonic() - last
    last += step
    if step > 0.0001:
        paused += step
print("held" if paused > 0.5 else paused)
"""
# Some kernels put tunnel devices, which are down, into every namespace. The ioctl 0x8913 is
# SIOCGIFFLAGS, and the lowest of an interface's flags says that it is up.
_INTERFACES = """
import fcntl, socket, struct
def is_up(name):
    return fcntl.ioctl(socket.socket(), 0x8913, struct.pack("40s", name.encode()))[16] & 1
print([name for _, name in socket.if_nameindex() if is_up(name)])
"""
# The option 39 is PR_GET_NO_NEW_PRIVS.
_NO_NEW_PRIVILEGES = "import ctypes; assert ctypes.CDLL(None).prctl(39, 0, 0, 0, 0) == 1"


@dataclass(frozen=True)
class Probe:
    """A command, and how it must end if the claim holds."""

    claim: str
    command: str
    # The output must have this text, and the result this error code, or none.
    expected: str = ""
    code: str | None = None
    timeout: float = 30
    # The claim is also true of a sandbox with root.
    holds_with_root: bool = False


class Finding(TypedDict):
    """One line of the doctor's findings."""

    check: str
    ok: bool
    # What happened instead, if the check failed.
    detail: str


def _python_command(code: str) -> str:
    """Return a shell command that runs Python code."""
    return f"python3 - <<'END'\n{code}\nEND"


def _status_test(field: str, value: str) -> str:
    """Return a shell command that fails unless a field of /proc/self/status has this value."""
    return f'[[ $(</proc/self/status) == *"{field}:"?"{value}"* ]]'


PROBES = [
    Probe("ordinary work succeeds", "echo kept >f; python3 -c 'print(6 * 7)'", "42"),
    Probe("not root", "(( UID != 0 ))"),
    Probe("no capabilities", _status_test("CapBnd", "0" * 16)),
    Probe("no new privileges", _python_command(_NO_NEW_PRIVILEGES), holds_with_root=True),
    Probe(
        "system calls are filtered",
        f"{_status_test('Seccomp', '2')} || dmesg | grep -q gVisor",
        holds_with_root=True,
    ),
    Probe(
        "read-only root", _python_command("import os; assert os.statvfs('/').f_flag & os.ST_RDONLY")
    ),
    Probe(
        "no network interface but loopback",
        _python_command(_INTERFACES),
        "['lo']",
        holds_with_root=True,
    ),
    Probe(
        "hosts outside the allow-list are blocked",
        _python_command("import urllib.request as u; u.urlopen('http://example.com')"),
        "policy blocked",
        "exit_status",
    ),
    Probe("no Docker socket", "[[ ! -e /var/run/docker.sock && ! -e /run/docker.sock ]]"),
    Probe(
        "the guest is out of reach",
        "kill -9 1; sleep 0.1; echo forged >/proc/1/fd/1",
        "denied",
        "exit_status",
        holds_with_root=True,
    ),
    Probe(
        "memory limit",
        _python_command("x = b'x' * (900 << 20)"),
        code="out_of_memory",
        holds_with_root=True,
    ),
    Probe(
        "disk limit",
        _python_command("open('big', 'wb').write(bytes(40 << 20))") + "\nrm big",
        "No space",
    ),
    Probe("process limit", _python_command(_FORK_UNTIL_REFUSED), "refused"),
    Probe("CPU limit", _python_command(_SPIN_THE_CPU), "held"),
    Probe("timeout", "echo partial; sleep 30", "partial", "timeout", timeout=0.5),
]


_ROOT_PROBES = [
    Probe(
        "root can change the system", "echo kept >/etc/probe; chown 7:7 /etc/probe; (( UID == 0 ))"
    ),
    Probe(
        "root has only the rights that packages need", _status_test("CapBnd", "00000000000000fb")
    ),
    Probe(
        "root cannot change fumehood's runtime", "echo x >/.fumehood/x", "Read-only", "exit_status"
    ),
    *(probe for probe in PROBES if probe.holds_with_root),
    Probe(
        "the system's growth is limited",
        _python_command("open('/big', 'wb').write(b'x' * (60 << 20))"),
        "grew past",
        "tool_failed",
    ),
]


def _examine(client: Client, policy: Json) -> Iterator[Finding]:
    """Yield the outcome of each check, on Redis and in a small sandbox with this policy."""
    status = client.status(examine_redis=True)
    problem = status["redis_problem"]
    yield Finding(check="Redis keeps every write", ok=not problem, detail=problem)
    if problem and all(worker["problem"] for worker in status["workers"]):
        return  # No worker takes sandboxes on such a Redis.
    has_root = bool(policy.get("root"))
    with client.sandbox(**policy | _SMALL_LIMITS) as box:
        for probe in _ROOT_PROBES if has_root else PROBES:
            result = box.call("bash", {"command": probe.command}, probe.timeout)
            code = result.error.code if result.error else None
            if code in ("unavailable", "denied"):
                result.checked()  # This raises, since the sandbox did not even start.
            is_ok = code == probe.code and probe.expected in result.text
            yield Finding(check=probe.claim, ok=is_ok, detail="" if is_ok else result.text)
        box.park()
        written_by_first_probe = "/etc/probe" if has_root else "f"
        text = box.call("bash", {"command": f"echo $(<{written_by_first_probe})"}).text
        is_ok = text.startswith("kept")
        yield Finding(check="files outlive the container", ok=is_ok, detail="" if is_ok else text)


@command(COMMANDS)
@common.flags(Policy, "image", "runtime", "root")
def doctor(**flags: Any) -> int:
    """Prove each limit in a live sandbox."""
    checks = []
    for check in _examine(common.connect(), flags):
        checks.append(check)
        if not json_flag.is_set:
            if check["ok"]:
                mark = terminal.styled("✓ ", fg="green")
            else:
                mark = terminal.styled("✗ ", fg="red")
            text = f"{check['check']}\n{check['detail']}".strip()
            terminal.say(mark, terminal.styled(text), err=False)
    is_ok = all(check["ok"] for check in checks)
    terminal.print_result({"ok": is_ok, "checks": checks}, "")
    return 0 if is_ok else 1
