"""The whole lockdown of a container, and the checks that it took hold."""

import math
import posixpath

from docker.types import LogConfig, Ulimit

from fumehood.sandbox.guest import wire
from fumehood.sandbox.layout import Layout
from fumehood.sandbox.policy import Policy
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
_JAVA = "JAVA_TOOL_OPTIONS"
_THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS RAYON_NUM_THREADS "
    "GOMAXPROCS PYTHON_CPU_COUNT CARGO_BUILD_JOBS"
)


def container_options(
    policy: Policy, image: Json, layout: Layout, engine: Json
) -> tuple[Json, Json]:
    """Arguments for Docker's `create_container` and `create_host_config`."""
    config = image.get("Config") or {}
    named = (config.get("User") or "").partition(":")[0]
    uid = int(named) if named.isdigit() and int(named) else _NOBODY
    uid, mounts = 0 if policy.root else uid, layout.mounts(policy.disk)
    memory = policy.memory + sum(mounts.values())  # files on a tmpfs count as memory
    # An image's VOLUME would be writable disk without a quota.
    tmpfs = dict.fromkeys(map(posixpath.normpath, config.get("Volumes") or ()), "ro,size=4k")
    for path, size in mounts.items():
        # strictatime lets a checkpoint notice writes through mmap.
        tmpfs[path] = (
            f"rw,exec,nosuid,nodev,strictatime,size={size},nr_inodes={max(size // 4096, 4096)},"
            f"uid={uid},gid={uid},mode={1777 if path.endswith(('/tmp', '/dev/shm')) else 755}"
        )
    container = {
        "image": image["Id"],
        "user": f"{uid}:{uid}",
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
        "cap_drop": ["ALL"],
        "cap_add": list(_ROOTS_RIGHTS) if policy.root else None,
        "security_opt": ["no-new-privileges"],
        "ipc_mode": "private",
        # Or on cgroup v2 the guest could take the host's counters for its own.
        "cgroupns": "private" if engine.get("CgroupVersion") == "2" else None,
        "sysctls": {"kernel.shm_rmid_forced": "1"},
        "mem_limit": memory,
        "memswap_limit": memory,
        "nano_cpus": int(policy.cpus * 1e9),
        "pids_limit": policy.pids,
        "ulimits": [Ulimit(name="core", soft=0, hard=0)],
        "runtime": policy.runtime,
        "log_config": LogConfig(type="none"),
        "init": False,  # only as PID 1 is the guest out of reach of signals
        "auto_remove": True,
    }
    return container, host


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


def check_engine(info: Json) -> None:
    """Docker drops a limit that the kernel lacks with only a warning. Refuse instead."""
    needs = {"MemoryLimit": "memory", "PidsLimit": "process", "CpuCfsQuota": "CPU"}
    missing = [f"a {name} limit" for key, name in needs.items() if not info.get(key)]
    profiles = [option for option in info.get("SecurityOptions") or () if "name=seccomp" in option]
    if not profiles or "unconfined" in profiles[0]:
        missing.append("a seccomp profile")
    if missing:
        raise Failure(
            f"This Docker engine cannot enforce {' or '.join(missing)}, so no sandbox will start. "
            "See the warnings of `docker info`."
        )


def check_guest(facts: Json, info: Json, policy: Policy) -> None:
    """Raises `Failure` unless what the guest sees of itself is locked down."""
    rights = sum(1 << bit for bit in _ROOTS_RIGHTS.values()) if policy.root else 0
    faults = {
        "it runs as root": facts.get("uid") == 0 and not policy.root,
        "its guest is not PID 1": facts.get("pid") != 1,
        "it has capabilities": facts.get("CapBnd") != f"{rights:016x}",
        "the engine hides its cgroup, so its memory cannot be limited": facts.get("blind"),
        "it has no seccomp filter": facts.get("Seccomp") != "2" and not _is_gvisor(info, policy),
        "its swap cannot be limited": not info.get("SwapLimit")
        and facts.get("SwapTotal") != "0 kB",
    }
    if found := [fault for fault, is_so in faults.items() if is_so]:
        raise Failure(f"The sandbox was not started, because {' and '.join(found)}.")


def _is_gvisor(info: Json, policy: Policy) -> bool:
    """gVisor filters system calls outside the sandbox, where the guest cannot see it.

    It is known by its program, since an operator may give any runtime any name.
    """
    runtime = (info.get("Runtimes") or {}).get(policy.runtime or info.get("DefaultRuntime")) or {}
    program = posixpath.basename(runtime.get("path") or runtime.get("runtimeType") or "")
    return program in ("runsc", "io.containerd.runsc.v1", "containerd-shim-runsc-v1")
