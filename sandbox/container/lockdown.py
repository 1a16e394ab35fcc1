"""The whole lockdown of a container, and the checks that it took hold.

Throughout, `engine_info` is the answer of `docker info`, and `image` that of `docker inspect`.
"""

import math
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from docker.types import DriverConfig, LogConfig, Mount, Ulimit

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container import diagnosis, image_accounts
from fumehood.sandbox.container.image_accounts import ImageAccount
from fumehood.sandbox.contract.layout import MIN_FOLDER_QUOTA, Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest import wire
from fumehood.tools.result import Failure, Json

HOSTNAME = "sandbox"
# With no network a container's loopback has no IPv6 address, unless this setting gives it one.
IPV6_SYSCTL = "net.ipv6.conf.all.disable_ipv6"
# Root gets the capabilities that managing packages and users needs, each given here with its bit.
# None of them allows a mount, a trace or a device.
_ROOT_CAPABILITY_BITS = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
}
# Under gVisor the guest starts with these capabilities, to set itself apart from the commands,
# which get none. See guest/confinement/identity.py.
_GVISOR_GUEST_CAPABILITIES = ("SETUID", "SETGID", "SETPCAP", "SYS_PTRACE")
_GVISOR_PROGRAMS = ("runsc", "io.containerd.runsc.v1", "containerd-shim-runsc-v1")
# gVisor ends whole at the container's memory limit. This margin lets the guest act first.
_GVISOR_MEMORY_MARGIN = 256 * MIB
_GVISOR_BASE_THREADS = 256
_GVISOR_THREADS_PER_PROCESS = 8

# With these, an overlay's folders can be renamed, its hard links hold, and its inodes stay.
_OVERLAY_OPTIONS = "redirect_dir=on,index=on,xino=on,metacopy=off"

_MIN_SHARED_MEMORY = 128 * MIB
_RUN_FOLDER_SIZE = 32 * MIB
# The guest's index of the files on disk gets this much memory, and more for a larger disk.
_INDEX_BASE_MEMORY = 64 * MIB
_DISK_BYTES_PER_INDEX_BYTE = 256
_TMPFS_BYTES_PER_INODE = 4096
_MIN_TMPFS_INODES = 4096
# A folder counts as having a quota if its size is within this factor of the policy's, plus 1 MiB.
_QUOTA_TOLERANCE = 1.1
# From this major version on, Docker can be asked for its built-in seccomp profile by name.
_BUILTIN_SECCOMP_VERSION = 23
# /proc/self/status shows this as "Seccomp" for a process that has a filter.
_SECCOMP_FILTER_MODE = "2"

_JAVA_OPTIONS_VARIABLE = "JAVA_TOOL_OPTIONS"
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "GOMAXPROCS",
    "PYTHON_CPU_COUNT",
    "CARGO_BUILD_JOBS",
)


class Dialect(NamedTuple):
    """The ways in which an engine or a runtime differs from Docker with runc."""

    is_podman: bool
    is_gvisor: bool

    @property
    def trusts_atime(self) -> bool:
        """Return whether mapping a file into memory is sure to move its time of access.

        A checkpoint finds writes through such a mapping by that time.
        """
        return not self.is_podman and not self.is_gvisor

    @property
    def limits_files(self) -> bool:
        """Return whether a tmpfs can limit its number of files. If not, the guest has to."""
        return not self.is_podman and not self.is_gvisor


def dialect(engine_info: Json, runtime: str | None) -> Dialect:
    """Return whether the engine is Podman, and whether `runtime` (None: the default) is gVisor.

    gVisor is known by its program, since an operator may give any runtime any name.
    """
    runtimes = engine_info.get("Runtimes") or {}
    entry = runtimes.get(runtime or engine_info.get("DefaultRuntime")) or {}
    program = posixpath.basename(entry.get("path") or entry.get("runtimeType") or "")
    return Dialect(is_podman="BuildahVersion" in engine_info, is_gvisor=program in _GVISOR_PROGRAMS)


def container_options(
    policy: Policy,
    image: Json,
    layout: Layout,
    engine_info: Json,
    disk_mounts: Json | None = None,
    volumes: Sequence[Json] = (),
) -> tuple[Json, Json]:
    """Return the arguments for Docker's `create_container`, and those for `create_host_config`.

    Together they lock a sandbox down. `disk_mounts` maps the path of each saved folder to its
    mount, or is None if those folders are to be in memory. Each of `volumes` takes the place of
    any tmpfs at its path.
    """
    image_config = image.get("Config") or {}
    account = image_accounts.of_sandbox(image, policy.root)
    engine_dialect = dialect(engine_info, policy.runtime)
    is_on_disk = disk_mounts is not None

    tmpfs_sizes = _tmpfs_sizes(policy, layout, is_on_disk)
    memory = _memory_limit(policy, tmpfs_sizes, is_on_disk, engine_dialect)
    # An image's VOLUME would be writable disk without a quota, so a read-only tmpfs covers it.
    of_image = {posixpath.normpath(path) for path in image_config.get("Volumes") or ()}
    tmpfs = dict.fromkeys(of_image - set(disk_mounts or ()), "ro,size=4k")
    if engine_dialect.is_podman and not policy.root:
        # Podman would otherwise mount these folders itself, with no limit on their size.
        tmpfs |= dict.fromkeys({"/run", "/var/tmp"} - set(layout.saved), "size=64k,mode=755")
    for path, size in tmpfs_sizes.items():
        tmpfs[path] = _tmpfs_options(path, size, account, engine_dialect)
    for volume in volumes:
        tmpfs.pop(volume["Target"], None)

    security_options = ["no-new-privileges"]
    if _is_unconfined_by_default(engine_info):
        security_options.append("seccomp=builtin")

    container = {
        "image": image["Id"],
        "user": "0:0" if engine_dialect.is_gvisor else str(account),
        "hostname": HOSTNAME,
        "working_dir": "/",
        "environment": _environment(policy, layout, image_config),
        "healthcheck": {"test": ["NONE"]},
        # With `detach` off, this also sets StdinOnce, so the guest ends with its worker.
        "stdin_open": True,
        "use_config_proxy": False,
    }
    host = {
        "network_mode": "none",
        "extra_hosts": {HOSTNAME: "127.0.0.1"},
        "read_only": not policy.root,
        "tmpfs": tmpfs,
        "mounts": [*(disk_mounts or {}).values(), *volumes],
        "cap_drop": ["ALL"],
        "cap_add": _capabilities(policy, engine_dialect),
        "group_add": list(map(str, account.other_groups)),
        "security_opt": security_options,
        "ipc_mode": "private",
        # In the host's cgroup v2 namespace, the guest could take the host's counters for its own.
        "cgroupns": "private" if engine_info.get("CgroupVersion") == "2" else None,
        "sysctls": {"kernel.shm_rmid_forced": "1", IPV6_SYSCTL: "0"},
        "mem_limit": memory,
        "memswap_limit": memory,
        "nano_cpus": int(policy.cpus * 1e9),
        "pids_limit": _pids_limit(policy, engine_dialect),
        "ulimits": [Ulimit(name="core", soft=0, hard=0)],
        "runtime": policy.runtime,
        "log_config": LogConfig(type="none"),
        # Only as PID 1 is the guest out of reach of signals.
        "init": False,
        "auto_remove": True,
    }
    return container, host


def tmpfs_volume(path: str, size: int, owner: ImageAccount) -> Mount:
    """Return the mount of a new tmpfs that the engine can name, so that it can be a layer."""
    options = _tmpfs_options(path, size, owner, Dialect(is_podman=False, is_gvisor=False))
    return _local_volume(path, type="tmpfs", device="tmpfs", o=options)


def overlay_volumes(path: str, base: str, layer: str, upper_path: str) -> list[Mount]:
    """Return the mounts of an overlay at `path`, and of its upper layer, read-only at `upper_path`.

    `base` and `layer` are folders of the engine. The layer has the folders "upper" and "work". Both
    must have been made by code that is trusted, since the engine follows any link in them.
    """
    folders = f"lowerdir={base},upperdir={layer}/upper,workdir={layer}/work"
    options = f"nosuid,nodev,strictatime,{folders},{_OVERLAY_OPTIONS}"
    upper = _local_volume(upper_path, type="none", device=f"{layer}/upper", o="bind,ro")
    return [_local_volume(path, type="overlay", device="overlay", o=options), upper]


def _local_volume(path: str, **options: str) -> Mount:
    """Return the mount of a volume with no name, which is removed with its container."""
    return Mount(path, None, no_copy=True, driver_config=DriverConfig("local", options))


def _tmpfs_sizes(policy: Policy, layout: Layout, is_on_disk: bool) -> dict[str, int]:
    """Return the size in bytes of each writable folder that is kept in memory, by its path.

    The saved folders are among them unless the sandbox `is_on_disk`.
    """
    sizes = {} if is_on_disk else layout.sizes(policy.disk)
    shared_memory = policy.memory // 2 if is_on_disk else policy.disk // 8
    sizes[wire.SHARED_MEMORY] = max(shared_memory, _MIN_SHARED_MEMORY)
    sizes[wire.RUN] = _RUN_FOLDER_SIZE
    return sizes


def _memory_limit(
    policy: Policy, tmpfs_sizes: dict[str, int], is_on_disk: bool, engine_dialect: Dialect
) -> int:
    """Return a container's memory limit in bytes: the policy's, plus all that is not processes.

    Files on a tmpfs count as memory. So do the guest's index of files on disk, and gVisor.
    """
    memory = policy.memory + sum(tmpfs_sizes.values())
    if is_on_disk:
        memory += _INDEX_BASE_MEMORY + policy.disk // _DISK_BYTES_PER_INDEX_BYTE
    if engine_dialect.is_gvisor:
        memory += _GVISOR_MEMORY_MARGIN
    return memory


def _pids_limit(policy: Policy, engine_dialect: Dialect) -> int:
    """Return the engine's limit on a container's processes and threads.

    gVisor needs threads of its own for each process, so there this limit is looser, and the guest
    sets the policy's.
    """
    if engine_dialect.is_gvisor:
        return _GVISOR_BASE_THREADS + _GVISOR_THREADS_PER_PROCESS * policy.pids
    return policy.pids


def _capabilities(policy: Policy, engine_dialect: Dialect) -> list[str]:
    """Return the Linux capabilities that a container starts with: none, but for root or gVisor."""
    if policy.root:
        return list(_ROOT_CAPABILITY_BITS)
    if engine_dialect.is_gvisor:
        return list(_GVISOR_GUEST_CAPABILITIES)
    return []


def _tmpfs_options(path: str, size: int, owner: ImageAccount, engine_dialect: Dialect) -> str:
    """Return the mount options for a writable tmpfs of `size` bytes at `path`."""
    mode = "1777" if path in ("/tmp", "/var/tmp", "/dev/shm") else "755"
    common = f"rw,exec,nosuid,nodev,size={size},mode={mode}"
    if engine_dialect.is_podman:
        # Podman's "U" gives the folder to the container's user.
        return f"{common},U,notmpcopyup"
    inodes = max(size // _TMPFS_BYTES_PER_INODE, _MIN_TMPFS_INODES)
    return f"{common},strictatime,nr_inodes={inodes},uid={owner.uid},gid={owner.gid}"


def _environment(policy: Policy, layout: Layout, image_config: Json) -> dict[str, str]:
    """Return the variables that make a container's programs use the proxy, and never prompt."""
    proxy_url = f"http://127.0.0.1:{wire.PROXY_PORT}"
    direct_hosts = f"localhost,127.0.0.1,::1,0.0.0.0,{HOSTNAME}"
    return {
        "HOME": layout.home,
        # Neither Node nor Java heeds the proxy variables unless it is told to.
        "NODE_USE_ENV_PROXY": "1",
        _JAVA_OPTIONS_VARIABLE: _java_options(image_config),
        "DEBIAN_FRONTEND": "noninteractive",
        "LANG": "C.UTF-8",
        "TERM": "dumb",
        # Git falls back on this address when no identity is configured.
        "EMAIL": "sandbox@example.com",
        "GIT_TERMINAL_PROMPT": "0",
        # With a buffer, a timeout would lose what Python had printed.
        "PYTHONUNBUFFERED": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
        **dict.fromkeys(("EDITOR", "GIT_EDITOR"), "true"),
        **dict.fromkeys(wire.PROXY_VARIABLES, proxy_url),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), direct_hosts),
        # Threads count as pids, and libraries would start one for each core of the host.
        **dict.fromkeys(_THREAD_COUNT_VARIABLES, str(math.ceil(policy.cpus))),
    }


def _java_options(image_config: Json) -> str:
    """Return the image's JAVA_TOOL_OPTIONS, followed by those that point Java at the proxy."""
    options = [
        pair.partition("=")[2]
        for pair in image_config.get("Env") or ()
        if pair.startswith(f"{_JAVA_OPTIONS_VARIABLE}=")
    ]
    for scheme in ("http", "https"):
        options.append(f"-D{scheme}.proxyHost=127.0.0.1")
        options.append(f"-D{scheme}.proxyPort={wire.PROXY_PORT}")
    return " ".join(options)


def _seccomp_option(engine_info: Json) -> str:
    """Return the engine's security option that describes seccomp, or "" if it lacks seccomp."""
    for option in engine_info.get("SecurityOptions") or ():
        if "name=seccomp" in option:
            return str(option)
    return ""


def _is_unconfined_by_default(engine_info: Json) -> bool:
    """Return whether the engine applies no seccomp profile unless asked to.

    Some releases of Docker Desktop are set up that way.
    """
    return "unconfined" in _seccomp_option(engine_info)


def _can_apply_seccomp(engine_info: Json) -> bool:
    """Return whether the engine gives containers a seccomp profile, by default or when asked."""
    major_version = int(re.split(r"\D", engine_info.get("ServerVersion", ""))[0] or 0)
    if _is_unconfined_by_default(engine_info):
        return major_version >= _BUILTIN_SECCOMP_VERSION
    return bool(_seccomp_option(engine_info))


def check_engine(engine_info: Json) -> None:
    """Raise `Failure` unless the engine can limit memory, processes, CPU and system calls.

    Docker itself would drop a limit that the kernel lacks, with only a warning. Rootless Podman
    is refused too.
    """
    needs = {"MemoryLimit": "memory", "PidsLimit": "process", "CpuCfsQuota": "CPU"}
    if dialect(engine_info, None).is_podman:
        if engine_info.get("Rootless"):
            raise Failure("Rootless Podman is not supported. Use its system socket.")
        if engine_info.get("CgroupVersion") == "2":
            # On cgroup v2 Podman always denies having a CPU quota, and a start fails if it is so.
            del needs["CpuCfsQuota"]
    missing = [f"a {name} limit" for key, name in needs.items() if not engine_info.get(key)]
    if not _can_apply_seccomp(engine_info):
        missing.append("a seccomp profile")
    if missing:
        raise Failure(
            f"This Docker engine cannot enforce {' or '.join(missing)}, so no sandbox will start. "
            f"{diagnosis.cure_for_missing_limits(engine_info)}"
        )


def check_policy(engine_info: Json, policy: Policy) -> None:
    """Raise `Failure` if the policy asks for what this engine or its runtime cannot keep safe."""
    engine_dialect = dialect(engine_info, policy.runtime)
    if engine_dialect.is_gvisor and policy.root:
        raise Failure(
            "gVisor does not keep the guest out of root's reach, so --root and --setup need "
            "another runtime. Under gVisor, build what you need into the image.",
            "denied",
        )
    if engine_dialect.is_gvisor and engine_dialect.is_podman:
        raise Failure("Podman cannot set a folder's owner for gVisor. Use Docker.", "denied")
    default = engine_info.get("DefaultRuntime")
    if engine_dialect.is_podman and policy.runtime not in (None, "", default):
        raise Failure(f"Podman would ignore the runtime {policy.runtime}, and use {default}.")


def check_guest(facts: Json, engine_info: Json, policy: Policy) -> None:
    """Raise `Failure` unless a new container is locked down, by the `facts` that its guest sees."""
    capability_bits = _ROOT_CAPABILITY_BITS.values() if policy.root else ()
    capability_mask = sum(1 << bit for bit in capability_bits)
    sizes = facts["sizes"].values() if isinstance(facts.get("sizes"), dict) else ()
    max_size = max(policy.disk, MIN_FOLDER_QUOTA) * _QUOTA_TOLERANCE + MIB
    lacks_quota = any(type(size) is not int or size > max_size for size in sizes)
    # gVisor filters system calls outside the sandbox, where the guest cannot see the filter.
    is_filtered = (
        facts.get("Seccomp") == _SECCOMP_FILTER_MODE
        or dialect(engine_info, policy.runtime).is_gvisor
    )
    is_swap_limited = engine_info.get("SwapLimit") or facts.get("SwapTotal") == "0 kB"
    faults = {
        "it runs as root": facts.get("uid") == 0 and not policy.root,
        "its guest is not PID 1": facts.get("pid") != 1,
        "it has capabilities": facts.get("CapBnd") != f"{capability_mask:016x}",
        "the engine hides its cgroup, so its memory cannot be limited": facts.get("blind"),
        "its folders have no quota": lacks_quota,
        "it has a network": facts.get("routes"),
        "it has no seccomp filter": not is_filtered,
        "its swap cannot be limited": not is_swap_limited,
    }
    found = [fault for fault, is_present in faults.items() if is_present]
    if found:
        raise Failure(f"The sandbox was not started, because {' and '.join(found)}.")
