"""The JSON that crosses the channel: every task for the guest, and how one ended.

These are types only. The guest is checked against them, but they are not sent to it.
"""

from typing import Any, Literal, NotRequired, TypedDict


class _Task(TypedDict, total=False):
    timeout: float
    stdin: bool  # the guest may ask for input
    limit: int  # sum the output up in so many characters, rather than send it whole
    live: bool  # with `limit`: also send samples of it as it comes


class Hello(_Task):
    """The first task. Its end has the `facts` by which the worker judges the lockdown."""

    op: Literal["hello"]
    memory: int
    pids: int
    connections: int
    workdir: str
    home: str
    saved: list[str]
    env: dict[str, str]
    system_disk: int  # by how much the system may grow, or 0 if it is read-only
    reserve: int  # what must stay free on the engine's disk, or 0 if the folders are in memory
    trusts_atime: bool  # mapping a file is sure to move its time of access
    max_files: int  # where the mounts have no such limit, or else 0
    gvisor_user: int  # under gVisor, the guest starts as root and commands get this user


class Bash(_Task):
    """A command in the lasting shell."""

    op: Literal["bash"]
    command: str
    restart: bool


class _Process(_Task):
    argv: list[str]
    env: NotRequired[dict[str, str]]
    cwd: NotRequired[str | None]
    user: NotRequired[str | None]
    needs: NotRequired[Literal["bash", "python"]]  # a program to put before `argv`, from wherever


class Program(_Process):
    """A program in a new process."""

    op: Literal["program"]
    answers: NotRequired[bool]  # it writes JSON to descriptor 3
    own_proxy: NotRequired[bool]  # it gets a port of its own, which tells its connections apart


class Spawn(_Process):
    """A program beside the line of calls, or with no `argv` a shell for a person."""

    op: Literal["spawn"]
    terminal: tuple[int, int] | None  # its rows and columns
    connections: list[int]  # for its stdin, its stdout and, with no terminal, its stderr


class Dial(_Task):
    """Connect to a server in the sandbox."""

    op: Literal["dial"]
    port: int
    connections: list[int]  # to it, and from it


class Look(_Task):
    """Only say how things stand, as the end of any task does."""

    op: Literal["look"]


class FileTool(_Task):
    """A function of `tools.in_sandbox`, in the shell's directory."""

    op: Literal["file_tool"]
    name: str
    arguments: dict[str, Any]


class Transfer(_Task):
    """A function of `guest.transfer`, in the workspace."""

    op: Literal["transfer"]
    name: Literal["write_bytes", "read_bytes", "read_tree", "survey"]
    arguments: dict[str, Any]
    user: NotRequired[str | None]


class Save(_Task):
    """Send what has changed since the last save or restore."""

    op: Literal["save"]
    kill: bool  # first end every process, so that nothing changes afterwards
    skeleton: NotRequired[bool]  # instead, list the untouched system, without its content
    again: list[str]  # files to send whole, since the store has dropped blocks of theirs


class Restore(_Task):
    """Make the changes that the input holds, as a `filestream`. It comes without a WANT."""

    op: Literal["restore"]
    afresh: bool  # also drop all that no checkpoint holds, as a new container would


class MakeDisks(_Task):
    """For the helper in `loopdevices.py`, not the guest. Its `facts` are `devices` and `free`."""

    op: Literal["make_disks"]
    sizes: list[int]
    uid: int


ChildTask = Program | FileTool | Transfer
GuestTask = Hello | Bash | ChildTask | Save | Restore | Look | Spawn | Dial


class TaskEnd(TypedDict, total=False):
    """How a task ended. The worker checks each type, and gives a missing key its zero."""

    exit_code: int
    stopped: str  # "timeout" or "cancelled"
    hit: list[str]  # "pids", "disk", and "memory" or "engine_memory", perhaps after "earlier_"
    head: str
    tail: str
    bytes: int
    copy: str  # the path of a longer part of the output
    new_shell: str  # the shell ended, and the next has the state of "now" or of "before" the call
    state_lost: bool
    crowded: bool  # no pid was free, so every process was killed first
    background: bool  # processes are still running
    unsaved: bool  # something may have changed since the last save
    memory: int
    error: str
    facts: dict[str, Any]
    volatile: list[str]  # what else no checkpoint holds: "shm", "sockets", "descriptors", "hosts"
    overflowed: str  # "system" if that has grown past the disk, or "engine" if its disk is full
    too_long: list[str]  # some of the paths that no checkpoint can hold
