"""The JSON that crosses the channel: every task for the guest, and how one ended.

These are types only. The guest is checked against them, but they are not sent to it.
"""

from typing import Any, Literal, NotRequired, TypedDict


class _Task(TypedDict, total=False):
    """The options that any task may have."""

    # The task is killed after this many seconds.
    timeout: float
    # If true, the guest may ask for input.
    stdin: bool
    # If given, the output is summed up in this many characters, rather than sent whole.
    limit: int
    # If true along with `limit`, samples of the output are also sent as it comes.
    live: bool
    # From now on the guest may have this many inotify watches. With 0 it may open no instance.
    watches: int


class Hello(_Task):
    """The first task. Its end has the `facts` by which the worker judges the lockdown."""

    op: Literal["hello"]
    # Processes may use this many bytes of memory in all.
    memory: int
    # There may be this many processes and threads.
    pids: int
    # This many connections to the proxy may be open at once.
    connections: int
    workdir: str
    home: str
    # Checkpoints contain these folders.
    saved: list[str]
    env: dict[str, str]
    # The system may grow by this many bytes. It is 0 if the system is read-only.
    system_disk: int
    # This many bytes must stay free on the engine's disk. It is 0 if the folders are in memory.
    reserve: int
    # If true, mapping a file is sure to move its time of access.
    trusts_atime: bool
    # A save fails with more files than this. It is 0 where the mounts enforce such a limit.
    max_files: int
    # Under gVisor, the guest starts as root and commands get this uid. Elsewhere it is 0.
    gvisor_user: int
    # Under gVisor, commands get the first of these as their gid, and the rest as further groups.
    gvisor_groups: list[int]
    # If this is not empty, the guest writes it to /etc/hosts.
    hosts: str
    # If true, the `facts` include the guest's own compiled code.
    wants_bytecode: bool


class Bash(_Task):
    """A task that runs a command in the persistent shell."""

    op: Literal["bash"]
    command: str
    # If true, every process is killed first, and the command gets a new shell.
    restart: bool


class PythonCell(_Task):
    """A task that runs code in the lasting Python. Its ANSWER frames are one line of JSON."""

    op: Literal["python"]
    code: str
    # If true, the code gets a new interpreter.
    restart: bool
    # This is the text of the program that is started if no interpreter is running.
    driver: str


class _Process(_Task):
    """The fields of a task that executes a program."""

    argv: list[str]
    env: NotRequired[dict[str, str]]
    cwd: NotRequired[str | None]
    user: NotRequired[str | None]
    # The guest finds this interpreter, in the image or the runtime, and puts it before `argv`.
    needs: NotRequired[Literal["bash", "python"]]


class Program(_Process):
    """A task that runs a program in a new process."""

    op: Literal["program"]
    # If true, the program writes JSON to descriptor 3.
    answers: NotRequired[bool]
    # If true, the program gets a proxy port of its own, which tells its connections apart.
    own_proxy: NotRequired[bool]


class SpawnTask(_Process):
    """A task that starts a program beside the calls, or with no `argv` a shell for a person."""

    op: Literal["spawn"]
    # These are the terminal's rows and columns. With None, the program gets pipes.
    terminal: tuple[int, int] | None
    # These connections carry its stdin, its stdout and, with no terminal, its stderr.
    connections: list[int]
    # If true, the program is an MCP server, whose work is that of the calls to it.
    serves_tools: NotRequired[bool]


class StartKept(_Process):
    """A task that starts a kept process. Most fields are those of `protocol.StartProcess`."""

    op: Literal["start_kept"]
    program: Literal["argv", "watcher"]
    terminal: tuple[int, int] | None
    tag: str
    description: dict[str, Any]
    # The process's input begins with these bytes, which are in base64.
    input: str
    keeps_input: bool
    lifetime: float | None
    opens_model_port: bool
    # The task waits this many seconds for the process to end.
    wait: float


class UseKept(_Task):
    """A task that uses a kept process. Its fields are those of `attachments.UseProcess`."""

    op: Literal["use_kept"]
    lists: bool
    pid: int
    tag: str
    input: str
    closes_input: bool
    terminal: tuple[int, int] | None
    signal: int
    follows: bool
    offset: int | None


class DialTask(_Task):
    """A task that connects to a server in the sandbox."""

    op: Literal["dial"]
    port: int
    # The first connection carries bytes to the server, and the second carries bytes from it.
    connections: list[int]


class Look(_Task):
    """A task that only reports the sandbox's status. It may come while another task runs."""

    op: Literal["look"]
    # If true, an idle guest gives its inotify instance back until its next task.
    rests: NotRequired[bool]


class Login(_Task):
    """A task that takes the environment which the image's start-up files give."""

    op: Literal["login"]
    # This is the home folder that the image gives its user.
    home: str


class KeepExports(_Task):
    """A task that gives every later command and shell the variables that the shell has exported."""

    op: Literal["keep_exports"]


class ServiceDefinition(TypedDict):
    """How to start a service, and how to tell that it is ready."""

    command: str
    # The service is waited for this many seconds at most.
    timeout: float
    # It is ready once something listens on this port, or once this command succeeds.
    ready: NotRequired[int | str | None]
    cwd: NotRequired[str | None]
    env: NotRequired[dict[str, str]]
    user: NotRequired[str | None]
    # For the image's ENTRYPOINT, these are that and its CMD, and `command` only describes them.
    entrypoint: NotRequired[list[str]]
    arguments: NotRequired[list[str]]


class ServicesTask(_Task):
    """A task that starts all wanted services or stops them, or does an action of the tool.

    The tool's answer is the `head` of the task's end.
    """

    op: Literal["services"]
    action: Literal["ensure", "stop_all", "start", "stop", "list", "logs"]
    # The policy declares these services.
    declared: dict[str, ServiceDefinition]
    # If true, what the `service` tool has started and stopped is forgotten first.
    only_declared: NotRequired[bool]
    name: NotRequired[str]
    definition: NotRequired[ServiceDefinition]


class FileTool(_Task):
    """A task that calls a function of `tools.in_sandbox`, in the shell's directory."""

    op: Literal["file_tool"]
    name: str
    arguments: dict[str, Any]


class Transfer(_Task):
    """A task that calls a function of `guest.tasks.transfer`, in the workspace."""

    op: Literal["transfer"]
    name: Literal[
        "write_bytes",
        "read_bytes",
        "read_tree",
        "manage_files",
        "survey",
        "list_reads",
        "bring_commits",
    ]
    arguments: dict[str, Any]
    user: NotRequired[str | None]


class SaveTask(_Task):
    """A task that sends what has changed since the last save or restore."""

    op: Literal["save"]
    # If true, every process is killed first, so that nothing changes afterwards.
    kill: bool
    # If true, the guest only lists the untouched system, without its content.
    skeleton: NotRequired[bool]
    # These files are to be sent whole, since the store has dropped blocks of theirs.
    again: list[str]


class Restore(_Task):
    """A task that makes the changes in its input, a `filestream` that comes without a WANT."""

    op: Literal["restore"]
    # If true, all that no checkpoint contains is dropped too, as it would be in a new container.
    afresh: bool


class DescribeIndex(_Task):
    """A task that sends a description of the index, for other guests to adopt."""

    op: Literal["describe_index"]
    # These saved folders are to be a shared base. With none, the untouched system is described.
    roots: list[str]


class AdoptIndex(_Task):
    """A task that takes the description in its input into the index. It comes without a WANT."""

    op: Literal["adopt_index"]
    # The upper layers of the described roots are mounted here. With none, it is of the system.
    uppers: list[str]


class MakeDisks(_Task):
    """A task for the helper in `loopdevices.py`, not for the guest, that makes loop devices.

    The `facts` of its end are `devices` and `free`.
    """

    op: Literal["make_disks"]
    sizes: list[int]
    # This is the uid and the gid of the folders' owner, with a colon between them.
    owner: str


ChildTask = Program | FileTool | Transfer
ProgramTask = Program | SpawnTask | StartKept
_Attachment = SpawnTask | DialTask | UseKept
TaskInSteps = Login | KeepExports | ServicesTask
TaskOnIndex = SaveTask | Restore | DescribeIndex | AdoptIndex
CallTask = Bash | PythonCell | ChildTask | TaskInSteps | StartKept
GuestTask = Hello | CallTask | TaskOnIndex | Look | _Attachment


class TaskEnd(TypedDict, total=False):
    """How a task ended. The worker checks each type, and gives a missing key its zero."""

    exit_code: int
    # If the guest killed the task, this is "timeout" or "cancelled".
    stopped: str
    # The task hit these limits: "pids", "disk", and "memory" or "engine_memory". The last two
    # have the prefix "earlier_" if a process was killed before the task began.
    hit: list[str]
    # These are the start of the output, its end, and its whole size.
    head: str
    tail: str
    bytes: int
    # This is the path of a file with a longer part of the output.
    copy: str
    # If the shell ended, the next has the state of "now" or of "before" the call.
    new_shell: str
    # If true, the shell's dump of its state was cut off, so that state was not recorded.
    state_lost: bool
    # The Python interpreter's variables are "lost" with this task, or were "lost_before" it.
    variables: str
    # If true, no pid was free, so every process was killed first.
    crowded: bool
    # If true, processes are still running.
    background: bool
    # If true, some of those are no service's, and so would not come back in a new container.
    has_jobs: bool
    # If true, the `service` tool has started a service that is still wanted.
    has_services: bool
    # If true after a look, something other than the running call and the services has been busy.
    others_were_busy: bool
    # These sentences are for whoever reads the next result.
    notes: list[str]
    # If true, something may have changed since the last save.
    unsaved: bool
    # The container uses this many bytes of memory.
    memory: int
    # The guest has this many inotify watches.
    watches: int
    error: str
    facts: dict[str, Any]
    # The sandbox has these things that no checkpoint contains: "shm", "sockets", "descriptors",
    # "settings", "attributes", "hosts" and "variables".
    volatile: list[str]
    # This is "system" if the system has outgrown the disk, or "engine" if the engine's is full.
    overflowed: str
    # These are some of the paths that are too long for a checkpoint.
    too_long: list[str]
