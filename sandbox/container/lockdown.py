"""The whole lockdown of a container, and the checks that it took hold."""

import math
import posixpath
import re
from typing import NamedTuple

from docker.types import LogConfig, Ulimit

from fumehood.sandbox.config.options import MIB
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json

HOSTNAME = "sandbox"
_NOBODY = 65534  # the one unprivileged user that nearly every image has a passwd entry for
# What packages and users need, each with its bit. None allows a mount, a trace or a device.
_ROOTS_RIGHTS = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
}
# Under gVisor the guest starts with these, and no command gets any. See guest/identity.py.
_TO_STAND_APART = ("SETUID", "SETGID", "SETPCAP", "SYS_PTRACE")
_GVISOR = ("runsc", "io.containerd.runsc.v1", "containerd-shim-runsc-v1")
_JAVA = "JAVA_TOOL_OPTIONS"
_THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS RAYON_NUM_THREADS "
    "GOMAXPROCS PYTHON_CPU_COUNT CARGO_BUILD_JOBS"
)


class Dialect(NamedTuple):
    """Where an engine or a runtime differs from Docker with runc."""

    is_podman: bool
    is_gvisor: bool

    @property
    def trusts_atime(self) -> bool:
        """Whether mapping a file moves its time of access. A checkpoint finds such writes by it."""
        return not self.is_podman and not self.is_gvisor

    @property
    def limits_files(self) -> bool:
        """Whether a tmpfs takes a limit on their number. If not, the guest holds one."""
        return not self.is_podman and not self.is_gvisor


def dialect(engine: Json, runtime: str | None) -> Dialect:
    """gVisor is known by its program, since an operator may give any runtime any name."""
    found = (engine.get("Runtimes") or {}).get(runtime or engine.get("DefaultRuntime")) or {}
    program = posixpath.basename(found.get("path") or found.get("runtimeType") or "")
    return Dialect("BuildahVersion" in engine, program in _GVISOR)


def user_of(policy: Policy, image: Json) -> int:
    """Of commands. An image may name a number, but never chooses root."""
    named = ((image.get("Config") or {}).get("User") or "").partition(":")[0]
    return 0 if policy.root else int(named) if named.isdigit() and int(named) else _NOBODY


def container_options(
    policy: Policy, image: Json, layout: Layout, engine: Json, disks: Json | None = None
) -> tuple[Json, Json]:
    """Arguments for Docker's `create_container` and `create_host_config`.

    `disks` has a mount for each saved folder, or else those are in memory.
    """
    config, uid = image.get("Config") or {}, user_of(policy, image)
    kind = dialect(engine, policy.runtime)
    in_memory = {} if disks else layout.sizes(policy.disk)
    in_memory[wire.SHARED_MEMORY] = max(
        policy.memory // 2 if disks else policy.disk // 8, 128 * MIB
    )
    in_memory[wire.RUN] = 32 * MIB
    memory = policy.memory + sum(in_memory.values())  # files on a tmpfs count as memory
    memory += (64 * MIB + policy.disk // 256) * bool(disks)  # for the guest's index of the files
    memory += 256 * MIB * kind.is_gvisor  # it ends whole at this limit, so the guest must act first
    # An image's VOLUME would be writable disk without a quota.
    volumes = {posixpath.normpath(path) for path in config.get("Volumes") or ()}
    tmpfs = dict.fromkeys(volumes - set(disks or ()), "ro,size=4k")
    if kind.is_podman and not policy.root:  # or it adds these itself, with no size
        tmpfs |= dict.fromkeys({"/run", "/var/tmp"} - set(layout.saved), "size=64k,mode=755")
    tmpfs |= {path: _tmpfs(path, size, uid, kind) for path, size in in_memory.items()}
    container = {
        "image": image["Id"],
        "user": "0:0" if kind.is_gvisor else f"{uid}:{uid}",
        "hostname": HOSTNAME,
        "working_dir": "/",
        "environment": _environment(policy, layout, config),
        "healthcheck": {"test": ["NONE"]},
        "stdin_open": True,  # with detach off this sets StdinOnce: the guest ends with its worker
        "use_config_proxy": False,
    }
    host = {
        "network_mode": "none",
        "extra_hosts": {HOSTNAME: "127.0.0.1"},
        "read_only": not policy.root,
        "tmpfs": tmpfs,
        "mounts": list((disks or {}).values()),
        "cap_drop": ["ALL"],
        "cap_add": list(_ROOTS_RIGHTS if policy.root else _TO_STAND_APART * kind.is_gvisor),
        "security_opt": ["no-new-privileges", *["seccomp=builtin"] * _is_unconfined(engine)],
        "ipc_mode": "private",
        # Or on cgroup v2 the guest could take the host's counters for its own.
        "cgroupns": "private" if engine.get("CgroupVersion") == "2" else None,
        "sysctls": {"kernel.shm_rmid_forced": "1"},
        "mem_limit": memory,
        "memswap_limit": memory,
        "nano_cpus": int(policy.cpus * 1e9),
        # gVisor needs threads of its own for each process, so there the guest sets the limit.
        "pids_limit": 256 + 8 * policy.pids if kind.is_gvisor else policy.pids,
        "ulimits": [Ulimit(name="core", soft=0, hard=0)],
        "runtime": policy.runtime,
        "log_config": LogConfig(type="none"),
        "init": False,  # only as PID 1 is the guest out of reach of signals
        "auto_remove": True,
    }
    return container, host


def _tmpfs(path: str, size: int, uid: int, kind: Dialect) -> str:
    mode = 1777 if path.endswith(("/tmp", "/dev/shm")) else 755
    own = f"strictatime,nr_inodes={max(size // 4096, 4096)},uid={uid},gid={uid}"
    return (
        f"rw,exec,nosuid,nodev,size={size},mode={mode},{'U,notmpcopyup' if kind.is_podman else own}"
    )


def _environment(policy: Policy, layout: Layout, config: Json) -> dict[str, str]:
    proxy, direct = (
        f"http://127.0.0.1:{wire.PROXY_PORT}",
        f"localhost,127.0.0.1,::1,0.0.0.0,{HOSTNAME}",
    )
    java = [pair.partition("=")[2] for pair in config.get("Env") or () if pair.startswith(_JAVA)]
    for scheme in ("http", "https"):
        java += (f"-D{scheme}.proxyHost=127.0.0.1", f"-D{scheme}.proxyPort={wire.PROXY_PORT}")
    return {
        "HOME": layout.home,
        # Neither Node nor Java heeds the proxy variables unless it is told to.
        "NODE_USE_ENV_PROXY": "1",
        _JAVA: " ".join(java),
        "DEBIAN_FRONTEND": "noninteractive",
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        "EMAIL": "sandbox@example.com",  # git's fallback identity
        "GIT_TERMINAL_PROMPT": "0",
        "PYTHONUNBUFFERED": "1",  # or a timeout would lose what Python had printed
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
        **dict.fromkeys(("EDITOR", "GIT_EDITOR"), "true"),
        **dict.fromkeys(wire.PROXY_VARIABLES, proxy),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct),
        # Threads count as pids, and libraries would start one for each core of the host.
        **dict.fromkeys(_THREAD_COUNTS.split(), str(math.ceil(policy.cpus))),
    }


def _seccomp(info: Json) -> str:
    return next((o for o in info.get("SecurityOptions") or () if "name=seccomp" in o), "")


def _is_unconfined(info: Json) -> bool:
    """By default, as on some releases of Docker Desktop."""
    return "unconfined" in _seccomp(info)


def check_engine(info: Json) -> None:
    """Docker drops a limit that the kernel lacks with only a warning. Refuse instead."""
    needs = {"MemoryLimit": "memory", "PidsLimit": "process", "CpuCfsQuota": "CPU"}
    if dialect(info, None).is_podman:
        if info.get("Rootless"):
            raise Failure("Rootless Podman is not supported. Use its system socket.")
        if info.get("CgroupVersion") == "2":  # it denies having this there, and fails if it has not
            del needs["CpuCfsQuota"]
    missing = [f"a {name} limit" for key, name in needs.items() if not info.get(key)]
    can_ask_for_one = int(re.split(r"\D", info.get("ServerVersion", ""))[0] or 0) >= 23
    if not _seccomp(info) or (_is_unconfined(info) and not can_ask_for_one):
        missing.append("a seccomp profile")
    if missing:
        raise Failure(
            f"This Docker engine cannot enforce {' or '.join(missing)}, so no sandbox will start. "
            "See the warnings of `docker info`."
        )


def check_policy(info: Json, policy: Policy) -> None:
    """Raises `Failure` for what this engine's runtime cannot keep safe."""
    kind = dialect(info, policy.runtime)
    if kind.is_gvisor and policy.root:
        raise Failure(
            "gVisor does not keep the guest out of root's reach, so --root and --setup need "
            "another runtime. Under gVisor, build what you need into the image.",
            "denied",
        )
    if kind.is_gvisor and kind.is_podman:
        raise Failure("Podman cannot set a folder's owner for gVisor. Use Docker.", "denied")
    if kind.is_podman and policy.runtime not in (None, "", own := info.get("DefaultRuntime")):
        raise Failure(f"Podman would ignore the runtime {policy.runtime}, and use {own}.")


def check_guest(facts: Json, info: Json, policy: Policy) -> None:
    """Raises `Failure` unless what the guest sees of itself is locked down."""
    rights = sum(1 << bit for bit in _ROOTS_RIGHTS.values()) if policy.root else 0
    sizes = facts["sizes"].values() if isinstance(facts.get("sizes"), dict) else ()
    most = max(policy.disk, 16 * MIB) * 1.1 + MIB
    faults = {
        "it runs as root": facts.get("uid") == 0 and not policy.root,
        "its guest is not PID 1": facts.get("pid") != 1,
        "it has capabilities": facts.get("CapBnd") != f"{rights:016x}",
        "the engine hides its cgroup, so its memory cannot be limited": facts.get("blind"),
        "its folders have no quota": any(type(size) is not int or size > most for size in sizes),
        # gVisor filters system calls outside the sandbox, where the guest cannot see it.
        "it has no seccomp filter": facts.get("Seccomp") != "2"
        and not dialect(info, policy.runtime).is_gvisor,
        "its swap cannot be limited": not info.get("SwapLimit")
        and facts.get("SwapTotal") != "0 kB",
    }
    if found := [fault for fault, is_so in faults.items() if is_so]:
        raise Failure(f"The sandbox was not started, because {' and '.join(found)}.")
