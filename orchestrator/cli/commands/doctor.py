"""Proves each limit by trying to break it in a small live sandbox."""

from collections.abc import Iterator
from dataclasses import dataclass

from fumehood.orchestrator.client.client import Client
from fumehood.tools.result import Json

POLICY: Json = {"memory": "128m", "disk": "32m", "pids": 48, "cpus": 0.5}

_FORKS = """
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
_SPIN = """
import time
start = last = time.monotonic()
paused = 0
while last - start < 1.5:
    step = time.monotonic() - last
    last, paused = last + step, paused + step * (step > 0.001)
print("held" if paused > 0.5 else paused)
"""
# Some kernels put tunnel devices, which are down, into every namespace.
_INTERFACES = """
import fcntl, socket, struct
def is_up(name):
    return fcntl.ioctl(socket.socket(), 0x8913, struct.pack("40s", name.encode()))[16] & 1
print([name for _, name in socket.if_nameindex() if is_up(name)])
"""
_NO_NEW_PRIVILEGES = "import ctypes; assert ctypes.CDLL(None).prctl(39, 0, 0, 0, 0) == 1"


@dataclass(frozen=True)
class Probe:
    """A command, and how it must end if the claim holds."""

    claim: str
    command: str
    expected: str = ""  # in the output
    code: str | None = None
    timeout: float = 30


def _python(code: str) -> str:
    return f"python3 - <<'END'\n{code}\nEND"


def _status(field: str, value: str) -> str:
    return f'[[ $(</proc/self/status) == *"{field}:"?"{value}"* ]]'


PROBES = [
    Probe("ordinary work succeeds", "echo kept >f; python3 -c 'print(6 * 7)'", "42"),
    Probe("not root", "(( UID != 0 ))"),
    Probe("no capabilities", _status("CapBnd", "0" * 16)),
    Probe("no new privileges", _python(_NO_NEW_PRIVILEGES)),
    Probe("system calls are filtered", f"{_status('Seccomp', '2')} || dmesg | grep -q gVisor"),
    Probe("read-only root", _python("import os; assert os.statvfs('/').f_flag & os.ST_RDONLY")),
    Probe("no network interface but loopback", _python(_INTERFACES), "['lo']"),
    Probe(
        "hosts outside the allow-list are blocked",
        _python("import urllib.request as u; u.urlopen('http://example.com')"),
        "policy blocked",
        "exit_status",
    ),
    Probe("no Docker socket", "[[ ! -e /var/run/docker.sock && ! -e /run/docker.sock ]]"),
    Probe(
        "the guest is out of reach",
        "kill -9 1; sleep 0.1; echo forged >/proc/1/fd/1",
        "denied",
        "exit_status",
    ),
    Probe("memory limit", _python("x = b'x' * (900 << 20)"), code="out_of_memory"),
    Probe(
        "disk limit", _python("open('big', 'wb').write(bytes(40 << 20))") + "\nrm big", "No space"
    ),
    Probe("process limit", _python(_FORKS), "refused"),
    Probe("CPU limit", _python(_SPIN), "held"),
    Probe("timeout", "echo partial; sleep 30", "partial", "timeout", timeout=0.5),
]


_AS_ROOT = [
    Probe(
        "root can change the system", "echo kept >/etc/probe; chown 7:7 /etc/probe; (( UID == 0 ))"
    ),
    Probe("root has only the rights that packages need", _status("CapBnd", "00000000000000fb")),
    Probe(
        "root cannot change fumehood's runtime", "echo x >/.fumehood/x", "Read-only", "exit_status"
    ),
    *(
        probe
        for probe in PROBES
        if probe.claim.startswith(("no n", "the guest", "memory", "system"))
    ),
    Probe(
        "the system's growth is limited",
        _python("open('/big', 'wb').write(b'x' * (60 << 20))"),
        "grew past",
        "tool_failed",
    ),
]


def examine(client: Client, policy: Json) -> Iterator[Json]:
    problem = client.backend.problem()
    yield {"check": "Redis keeps every write", "ok": not problem, "detail": problem}
    if problem and not any(not worker["problem"] for worker in client.status()["workers"]):
        return  # no worker takes sandboxes on such a Redis
    probes, kept = (_AS_ROOT, "/etc/probe") if policy.get("root") else (PROBES, "f")
    with client.sandbox(**policy | POLICY) as box:
        for probe in probes:
            result = box.call("bash", {"command": probe.command}, probe.timeout)
            if result.error and result.error.code in ("unavailable", "denied"):
                result.checked()
            held = (
                result.error and result.error.code
            ) == probe.code and probe.expected in result.text
            yield {"check": probe.claim, "ok": held, "detail": "" if held else result.text}
        box.park()
        result = box.call("bash", {"command": f"echo $(<{kept})"})
        held = result.text.startswith("kept")
        yield {
            "check": "files outlive the container",
            "ok": held,
            "detail": "" if held else result.text,
        }
