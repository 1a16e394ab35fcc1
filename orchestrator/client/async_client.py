"""`AsyncClient`: the client for asyncio. Each method runs that of `Client` in a thread.

Cancelling a task kills the call that it waits for, where the method can be stopped.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from fumehood.orchestrator.api.events import Event, LiveEvent
from fumehood.orchestrator.client.administration import Accounts
from fumehood.orchestrator.client.aio import in_thread
from fumehood.orchestrator.client.changes import Changes
from fumehood.orchestrator.client.client import Client
from fumehood.orchestrator.client.forward import Forward
from fumehood.orchestrator.client.run import Outcome, Run
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.client.spawned_process import Process
from fumehood.tools.spec import Spec

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
_Method = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


class _Twin(Generic[T]):
    """The asyncio form of an object, which is `blocking`."""

    def __init__(self, blocking: T) -> None:
        self.blocking = blocking


def _converting(
    method: Callable[Concatenate[Any, P], T], convert: Callable[[T], U]
) -> _Method[P, U]:
    """Return the asyncio form of a blocking method, whose value is passed through `convert`."""
    can_stop = "stop" in inspect.signature(method).parameters

    @functools.wraps(method)
    async def call(self: _Twin[Any], /, *arguments: Any, **keywords: Any) -> U:
        """Run the method in a thread, and return its value."""

        def work(stop: threading.Event) -> T:
            """Call the method, with the event that is set if the task is cancelled."""
            stopping = {"stop": stop} if can_stop else {}
            call_with: Any = functools.partial(method, self.blocking)
            value: T = call_with(*arguments, **stopping | keywords)
            return value

        return convert(await in_thread(work))

    return call


def _awaitable(method: Callable[Concatenate[Any, P], T]) -> _Method[P, T]:
    """Return the asyncio form of a blocking method whose value is plain data."""
    return _converting(method, lambda value: value)


@contextlib.asynccontextmanager
async def _entered(manager: contextlib.AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter a blocking context manager in a thread, and leave it in one."""
    value = await in_thread(lambda _: manager.__enter__())
    try:
        yield value
    finally:
        await in_thread(lambda _: manager.__exit__(None, None, None))


class _Closing(_Twin[T]):
    """The asyncio form of an object that is its own context manager."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        leave: Any = type(self.blocking).__exit__  # type: ignore[attr-defined]
        await in_thread(lambda _: leave(self.blocking, None, None, None))


class AsyncChanges(_Twin[Changes]):
    """The asyncio form of `Changes`. Its attributes are those of `blocking`."""

    summary = _awaitable(Changes.summary)
    patch = _awaitable(Changes.patch)
    apply = _awaitable(Changes.apply)


class AsyncForward(_Closing[Forward]):
    """The asyncio form of `Forward`."""

    def __init__(self, blocking: Forward) -> None:
        super().__init__(blocking)
        self.port = blocking.port
        self.url = blocking.url

    close = _awaitable(Forward.close)


class AsyncProcess(_Closing[Process]):
    """The asyncio form of `Process`."""

    wait = _awaitable(Process.wait)
    poll = _awaitable(Process.poll)
    kill = _awaitable(Process.kill)
    resize = _awaitable(Process.resize)

    async def read(self, *, stderr: bool = False) -> bytes:
        """Return the next output of stdout or of `stderr`, or b"" at its end."""
        stream = self.blocking.stderr if stderr else self.blocking.stdout
        return await in_thread(lambda _: stream.read1())

    async def write(self, data: bytes) -> None:
        """Send bytes to the program's input."""
        await in_thread(lambda _: self.blocking.stdin.write(data))

    async def close_stdin(self) -> None:
        """Close the program's input."""
        await in_thread(lambda _: self.blocking.stdin.close())


def _as_sandbox(blocking: Sandbox) -> "AsyncSandbox":
    """Return the asyncio form of a sandbox."""
    return AsyncSandbox(blocking)


def _as_sandboxes(blocking: list[Sandbox]) -> list["AsyncSandbox"]:
    """Return the asyncio form of each of some sandboxes."""
    return list(map(AsyncSandbox, blocking))


class AsyncSandbox(_Closing[Sandbox]):
    """The asyncio form of `Sandbox`."""

    @property
    def name(self) -> str:
        """Return the sandbox's name."""
        return self.blocking.name

    @property
    def tools(self) -> Mapping[str, Spec]:
        """Return the tools that `call` takes, by name."""
        return self.blocking.tools

    close = _awaitable(Sandbox.close)
    remove = _awaitable(Sandbox.remove)
    info = _awaitable(Sandbox.info)
    call = _awaitable(Sandbox.call)
    exec = _awaitable(Sandbox.exec)
    spawn = _converting(Sandbox.spawn, AsyncProcess)
    forward = _converting(Sandbox.forward, AsyncForward)
    write_bytes = _awaitable(Sandbox.write_bytes)
    read_bytes = _awaitable(Sandbox.read_bytes)
    save = _awaitable(Sandbox.save)
    park = _awaitable(Sandbox.park)
    checkpoints = _awaitable(Sandbox.checkpoints)
    rewind = _awaitable(Sandbox.rewind)
    fork = _converting(Sandbox.fork, _as_sandbox)
    forks = _converting(Sandbox.forks, _as_sandboxes)
    warm = _awaitable(Sandbox.warm)
    copy_in = _awaitable(Sandbox.copy_in)
    sync = _awaitable(Sandbox.sync)
    changed_since = _awaitable(Sandbox.changed_since)
    undo_apply = _awaitable(Sandbox.undo_apply)
    export = _awaitable(Sandbox.export)

    async def take(self, other: "AsyncSandbox", *, markers: bool = False) -> list[Any]:
        """Merge another sandbox's changes into this one, as `Sandbox.take` does."""
        return await in_thread(lambda _: self.blocking.take(other.blocking, markers=markers))

    def keep_open(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Return a context manager that keeps the sandbox from being parked when it is idle."""
        return _entered(self.blocking.keep_open())

    @contextlib.asynccontextmanager
    async def changes(self, *, unapplied: bool = False) -> AsyncIterator[AsyncChanges]:
        """Compare the workspace with what went in, as `Sandbox.changes` does."""
        async with _entered(self.blocking.changes(unapplied=unapplied)) as changes:
            yield AsyncChanges(changes)


def _as_run(blocking: Run) -> "AsyncRun":
    """Return the asyncio form of a run."""
    return AsyncRun(blocking)


def _as_runs(blocking: list[Run]) -> list["AsyncRun"]:
    """Return the asyncio form of each of some runs."""
    return list(map(AsyncRun, blocking))


def _as_run_or_none(blocking: Run | None) -> "AsyncRun | None":
    """Return the asyncio form of a run, if there is one."""
    return AsyncRun(blocking) if blocking else None


class AsyncRun(_Twin[Run]):
    """The asyncio form of `Run`. Awaiting it gives its outcome, and iterating it its events."""

    @property
    def id(self) -> str:
        """Return the run's id."""
        return self.blocking.id

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self.blocking.__await__()

    def __aiter__(self) -> AsyncIterator[Event | LiveEvent]:
        return aiter(self.blocking)

    async def sandbox(self) -> AsyncSandbox:
        """Return the run's sandbox."""
        return AsyncSandbox(await in_thread(lambda _: self.blocking.sandbox))

    async def events(self) -> list[Event | LiveEvent]:
        """Return the journal as it is now. To follow the run, iterate over the run itself."""
        return await in_thread(lambda _: list(self.blocking.events(follow=False)))

    info = _awaitable(Run.info)
    details = _awaitable(Run.details)
    transcript = _awaitable(Run.transcript)
    check = _awaitable(Run.check)
    children = _converting(Run.children, _as_runs)
    family = _awaitable(Run.family)
    wait = _awaitable(Run.wait)
    outcome = _awaitable(Run.outcome)
    send = _awaitable(Run.send)
    undo = _awaitable(Run.undo)
    redo = _awaitable(Run.redo)
    add_note = _awaitable(Run.add_note)
    allow = _awaitable(Run.allow)
    resume = _converting(Run.resume, _as_run)
    fork = _converting(Run.fork, _as_run)
    interrupt = _awaitable(Run.interrupt)
    cancel = _awaitable(Run.cancel)
    decide = _awaitable(Run.decide)
    remove = _awaitable(Run.remove)


class AsyncAccounts(_Twin[Accounts]):
    """The asyncio form of `Accounts`."""

    add_token = _awaitable(Accounts.add_token)
    tokens = _awaitable(Accounts.tokens)
    revoke_token = _awaitable(Accounts.revoke_token)
    tenants = _awaitable(Accounts.tenants)
    set_tenant = _awaitable(Accounts.set_tenant)
    audit = _awaitable(Accounts.audit)


class AsyncClient(_Closing[Client]):
    """The asyncio form of `Client`, which takes the same arguments."""

    def __init__(self, url: str | None = None, **keywords: Any) -> None:
        super().__init__(Client(url, **keywords))
        self.accounts = AsyncAccounts(self.blocking.accounts)

    close = _awaitable(Client.close)
    sandbox = _converting(Client.sandbox, _as_sandbox)
    warm = _awaitable(Client.warm)
    resolve = _awaitable(Client.resolve)
    find_sandbox = _converting(Client.find_sandbox, _as_sandbox)
    sandbox_info = _awaitable(Client.sandbox_info)
    sandboxes = _awaitable(Client.sandboxes)
    start = _converting(Client.start, _as_run)
    submit = _converting(Client.submit, _as_run)
    find_run = _converting(Client.find_run, _as_run)
    run_by_id = _converting(Client.run_by_id, _as_run_or_none)
    runs = _awaitable(Client.runs)
    remove = _awaitable(Client.remove)
    remove_unused = _awaitable(Client.remove_unused)
    undo_apply = _awaitable(Client.undo_apply)
    undo_export = _awaitable(Client.undo_export)
    memory_names = _awaitable(Client.memory_names)
    memory_notes = _awaitable(Client.memory_notes)
    clear_memory = _awaitable(Client.clear_memory)
    status = _awaitable(Client.status)
    gc = _awaitable(Client.gc)
    verify = _awaitable(Client.verify)
    disk_usage = _awaitable(Client.disk_usage)
