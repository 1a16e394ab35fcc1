"""The entry point for programs: sandboxes and runs, on the local stack or a fleet."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from typing_extensions import TypedDict

from fumehood.orchestrator.agents.toolbox import Toolbox
from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import Api, Report
from fumehood.orchestrator.api.replies import (
    DiskUsage,
    MemoryNote,
    Removed,
    RunInfo,
    SandboxInfo,
    Status,
    Undone,
)
from fumehood.orchestrator.client.administration import Accounts
from fumehood.orchestrator.client.keyword_options import SandboxOptions
from fumehood.orchestrator.client.keywords import RunKeywords, SandboxKeywords
from fumehood.orchestrator.client.run import Run
from fumehood.orchestrator.client.run_plan import RunPlan, plan_run
from fumehood.orchestrator.client.sandbox import Sandbox
from fumehood.orchestrator.project import user_folders
from fumehood.orchestrator.project.copy_in import intake, personal_files, setup_cache
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.orchestrator.project.write_back import undo
from fumehood.sandbox.config import settings
from fumehood.sandbox.config.values import strings
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Verified
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import one_line


class SandboxRow(TypedDict):
    """A named sandbox, as `fumehood ps -s` lists it."""

    name: str
    creator: str | None
    # The worker that holds the sandbox, or None if it is parked.
    worker: str | None
    checkpoint: int
    # The options of the policy that were given.
    policy: Json
    # This is the Unix time at which the sandbox was last used.
    used: float
    # This is what the checkpoints use in the store, shared blocks included.
    bytes: int
    labels: dict[str, str]
    # The sandbox is deleted once it has gone unused for this many seconds.
    ttl: float | None


def _log_line(line: str) -> None:
    """Give a line that nobody has asked for to the logger "fumehood", at the level INFO."""
    logging.getLogger("fumehood").info("%s", line)


class Client:
    """Uses the service or the Redis at `url`, or else starts the local stack.

    `url` is by default FUMEHOOD_URL or FUMEHOOD_REDIS_URL, and a service's `token` FUMEHOOD_TOKEN.
    Threads may share a client. `report` gets the lines that the command line would print, such as
    why a call waits or what was left out. By default they go to the logger "fumehood", as INFO. Any
    method raises `InvalidInput` for a wrong argument, and `Failure` if Redis stays away for 30 s
    or the local stack does not start. `anthropic` is a ready client of the SDK, for the runs that
    this process drives.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        report: Report = _log_line,
        anthropic: Any = None,
    ) -> None:
        if anthropic is not None:
            _check_is_synchronous(anthropic)
        self.report = report
        self._api = _connect(url, token, self._report, anthropic)
        self.accounts = Accounts(self._api)

    def _report(self, line: str) -> None:
        """Pass a line of progress to `report`, which a program may have replaced meanwhile."""
        self.report(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Interrupt the runs that this client drives, and remove its unnamed sandboxes.

        In a forked child, this leaves the parent's runs and sandboxes alone.
        """
        self._api.close()

    def sandbox(self, name: str | None = None, **keywords: Unpack[SandboxKeywords]) -> Sandbox:
        """Return a sandbox that lasts until it is closed, or with a `name`, until it is removed.

        Policy keys that are given change an existing sandbox: lists add up, an empty one clears its
        key, and the rest stay as they were. If it cannot open with them, this raises `Failure` and
        changes nothing. A new sandbox gets its container with its first call.
        """
        options = SandboxOptions.load(keywords)
        choice = options.read_tools()
        inputs = options.chosen_inputs()
        fields = {"name": name, "policy": options.part(Policy), "keeping": options.part(Keeping)}
        request = requests.OpenSandbox.parse(fields)
        content = requests.FirstContent(start_from=options.start_from)
        exists = bool(options.setup and name and self._api.sandboxes.find(name))
        with self._with_setup(content, Policy() if exists else request.policy, inputs) as content:
            opened = self._api.sandboxes.open(request.replace(first_content=content))
        # A sandbox that holds only half of its first content must not be taken for a whole one.
        is_a_new_copy = opened.is_new and content != requests.FirstContent()
        with self._removed_on_failure(opened.name, should_remove=is_a_new_copy or name is None):
            if is_a_new_copy and not content.set_up_in:
                stored = intake.upload(self._api.files, opened.name, inputs, self._report)
                self._api.files.add_inputs(opened.name, requests.AddInputs(inputs=stored))
        with self._removed_on_failure(opened.name, should_remove=name is None):
            if choice.needs_a_sandbox:
                toolbox = self._api.sandboxes.load_tools(opened.name, choice)
            else:
                toolbox = Toolbox.of_builtin(choice)
            box = Sandbox(self._api, self._report, opened.name, toolbox, is_temporary=name is None)
            if inputs.paths and not is_a_new_copy:
                box.copy_in(*inputs.paths, secrets=inputs.secrets)
        return box

    def warm(self, n: int, **keywords: Unpack[SandboxKeywords]) -> None:
        """Return once `n` containers are ready for sandboxes or runs that start with these options.

        They are kept for five minutes. For a sandbox's forks, use `Sandbox.warm`. Raises `Failure`
        if the workers lack the room.
        """
        request = requests.WarmContainers.parse({"count": n})
        if not keywords.get("setup"):  # Inputs go into a container that is running already.
            keywords["inputs"] = None
        with self.sandbox(**keywords) as example:
            example.warm(request.count)

    @contextlib.contextmanager
    def _with_setup(
        self, content: requests.FirstContent, policy: Policy, inputs: Inputs
    ) -> Iterator[requests.FirstContent]:
        """Yield `content` with the name of a sandbox that has the inputs and the policy's set-up.

        That sandbox lasts for the block. `content` stays as it is if the policy has no set-up, or
        if the new sandbox starts from another one.
        """
        # The service refuses a set-up together with `start_from`.
        if not policy.setup or content != requests.FirstContent():
            yield content
            return
        with setup_cache.prepared(self._api, policy, [inputs], self._report) as ready:
            yield content.replace(set_up_in=ready)

    @contextlib.contextmanager
    def _removed_on_failure(self, sandbox: str, should_remove: bool = True) -> Iterator[None]:
        """Remove a half-made sandbox if the block raises, unless `should_remove` is false."""
        try:
            yield
        except BaseException:
            if should_remove:
                # The service refuses if the sandbox's run has begun after all.
                with contextlib.suppress(InvalidInput):
                    self._api.sandboxes.remove(sandbox)
            raise

    def resolve(self, name: str) -> str:
        """Return the full name of a sandbox or a run, which shares its id with its sandbox.

        Raises `InvalidInput` if there is none, or if `name` starts the ids of several runs.
        """
        return self._resolve(name)

    def _resolve(self, name: str, **switches: bool) -> str:
        """Return the full name of the run or the sandbox that `name` means in the current folder.

        `switches` are the boolean fields of a `Lookup`. Raises `InvalidInput` unless one matches.
        """
        fields = {"name": name, "folder": user_folders.current_folder(), **switches}
        return self._api.resolve(requests.Lookup.parse(fields))

    def find_sandbox(self, name: str) -> Sandbox:
        """Return a named sandbox that exists, or the sandbox of a run. Raises as `resolve` does."""
        return Sandbox(self._api, self._report, self.resolve(name), was_last=name == "last")

    def sandbox_info(self, name: str) -> SandboxInfo | None:
        """Return the sandbox of exactly this name, or None if there is none."""
        return self._api.sandboxes.find(name)

    def sandboxes(
        self,
        limit: int | None = None,
        *,
        labels: Mapping[str, str] | Sequence[str] = (),
        after: str | None = None,
    ) -> list[SandboxRow]:
        """Return the named sandboxes that have all the `labels`, by name.

        To get the next page, give the last name of the one before as `after`.
        """
        query = requests.SandboxQuery.parse({"limit": limit, "labels": labels, "after": after})
        return [
            SandboxRow(
                name=box.name,
                creator=box.creator,
                worker=box.worker,
                checkpoint=box.checkpoint,
                policy=box.policy.model_dump(mode="json"),
                used=box.used,
                bytes=box.bytes,
                labels=box.labels,
                ttl=box.ttl,
            )
            for box in self._api.sandboxes.list_named(query)
        ]

    def start(self, task: str, *, warm: bool = False, **keywords: Unpack[RunKeywords]) -> Run:
        """Begin a run whose loop is a thread of this process, with the options of `fumehood run`.

        Without a model key it is left to an orchestrator, and raises `Failure` if there is none.
        What goes wrong later is in the run's `Outcome`. With `warm` the sandbox and its processes
        stay when the run ends, until they have been idle for a while.

        With an `id` that exists, this gives that run, and takes it up again if it was cut short by
        a crash, Ctrl-C or an outage. It raises `InvalidInput` if that run has another task.
        """
        return self.launch(plan_run(task, keywords, warm=warm))

    def submit(self, task: str, *, warm: bool = False, **keywords: Unpack[RunKeywords]) -> Run:
        """Begin a run as `start` does, but in an orchestrator, so that it outlasts this process."""
        return self.launch(plan_run(task, keywords, warm=warm, detach=True))

    def check(self, plan: RunPlan) -> None:
        """Raise what would keep a run from starting, such as a missing key, and start nothing."""
        self._api.runs.check(plan.to_request())

    def prepared(self, plan: RunPlan) -> contextlib.AbstractContextManager[str]:
        """Return a context manager that gives a sandbox with a plan's inputs and set-up.

        Within its block, runs with that policy and those inputs can name it as `prepared_in`. They
        then share its files, and the inputs are read only once.
        """
        return setup_cache.prepared(self._api, plan.agent.policy, [plan.inputs], self._report)

    def launch(self, plan: RunPlan) -> Run:
        """Begin a run that is planned in full. `start` and `submit` make the plan from keywords."""
        api = self._api
        request = plan.to_request()
        if plan.id and api.runs.find(plan.id):
            return self._resume_existing(plan.id, request)
        is_detached = api.runs.check(request)
        own_files = personal_files.pack(plan.personal_files, self._report)
        with self._with_setup(request.first_content, plan.agent.policy, plan.inputs) as content:
            run = api.runs.reserve(request.replace(first_content=content))
        if not run:  # Another client has started it meanwhile.
            return self._resume_existing(plan.id or "", request)
        with self._removed_on_failure(run):
            # Filling the workspace would make a detached run wait for its container.
            may_fill = not is_detached
            missing = Inputs() if content.set_up_in else plan.inputs
            inputs = intake.upload(api.files, run, missing, self._report, may_fill)
            tests = Inputs(plan.check_inputs, plan.inputs.secrets)
            check_inputs = intake.upload_hidden_tests(
                api.files, run, tests, plan.inputs.paths, plan.agent.check or "", self._report
            )
            if own_files:
                self._unpack_in_home(run, own_files)
            uploaded = requests.RunInputs(inputs=inputs, check_inputs=check_inputs)
            started = api.runs.start(run, uploaded)
            return Run(api, self._report, started.id, started.first_new_event)

    def _unpack_in_home(self, sandbox: str, archive: bytes) -> None:
        """Unpack a tar in a sandbox's home folder. Raises `Failure` if that fails."""
        unpack = requests.RunProgram(argv=("sh", "-c", 'tar -xf - -C "$HOME"'))
        done = self._api.sandboxes.exec(sandbox, unpack, archive)
        if done.exit_code:
            why = one_line(done.stderr.decode(errors="replace"), 300)
            raise Failure(f"Your own files could not go in: {why}", "tool_failed")

    def _resume_existing(self, run: str, request: requests.NewRun) -> Run:
        """Return the run that already has a new run's id, resumed if it was cut short."""
        resume = requests.ResumeRun(
            only_if_cut_short=True, expected_task=request.task, driving=request.driving
        )
        started = self._api.runs.resume(run, resume)
        self._report(f"the run {run} exists already, and keeps the input and options that it has")
        return Run(self._api, self._report, started.id, started.first_new_event)

    def find_run(self, name: str) -> Run:
        """Return a run by its id, by a unique start of a generated id, or by "last".

        "last" is the run that you have most recently used, among those of the current folder's
        project if it has any. Raises `InvalidInput` if there is no such run.
        """
        run = self._resolve(name, runs_only=True)
        return Run(self._api, self._report, run, was_last=name == "last")

    def run_by_id(self, run: str) -> Run | None:
        """Return the run of exactly this id, or None if there is none."""
        return Run(self._api, self._report, run) if self._api.runs.find(run) else None

    def runs(
        self,
        limit: int | None = None,
        *,
        labels: Mapping[str, str] | Sequence[str] = (),
        status: str | Sequence[str] = (),
        after: str | None = None,
    ) -> list[RunInfo]:
        """Return the runs that have all the `labels` and one of the statuses, the newest first.

        To get the next page, give the last id of the one before as `after`.
        """
        fields = {"limit": limit, "labels": labels, "statuses": status, "after": after}
        return self._api.runs.query(requests.RunQuery.parse(fields))

    def remove(self, names: Iterable[str] | str, dry_run: bool = False) -> list[str]:
        """Delete runs and named sandboxes, even ones at work, and return their full names.

        If a name is unknown, this raises `InvalidInput` and deletes nothing.
        """
        if isinstance(names, str):
            names = [names]
        found = list(dict.fromkeys(self._resolve(name, is_for_removal=True) for name in names))
        if dry_run:
            return found
        for name in found:
            if self._api.runs.find(name):
                self._api.runs.remove(name)
            else:
                self._api.sandboxes.remove(name)
        return found

    def remove_unused(self, which: requests.RemovalFilter) -> Removed:
        """Delete the runs or the named sandboxes that match a filter and are not in use."""
        return self._api.remove_unused(which)

    def undo_apply(
        self, folder: str | os.PathLike[str] = ".", *, accept: Sequence[str] = ()
    ) -> Undone:
        """Take back the last apply to a folder, or to one above it, whichever sandbox made it.

        That works even if the sandbox has been removed. It raises as `Sandbox.undo_apply` does.
        """
        return undo.undo_last(self._api, None, Path(folder).resolve(), strings(accept, "accept"))

    def undo_export(
        self, folder: str | os.PathLike[str] = ".", *, accept: Sequence[str] = ()
    ) -> Undone:
        """Bring back the files of the last export that replaced any in a folder.

        Given a file, it takes the last export that replaced that file. The files that the export
        added stay. It raises as `undo_apply` does.
        """
        place = Path(folder).expanduser()
        place = place.resolve() if place.is_dir() else place.parent.resolve() / place.name
        return undo.undo_export(self._api, place, strings(accept, "accept"))

    def memory_names(self) -> list[str]:
        """Return the names that were given to `remember`, and that hold something."""
        return self._api.memory_names()

    def memory_notes(self, name: str) -> list[MemoryNote]:
        """Return the notes that runs have left in a memory, oldest first."""
        return self._api.memory_notes(name)

    def clear_memory(self, name: str) -> None:
        """Forget all that a memory holds."""
        self._api.clear_memory(name)

    def status(self, examine_redis: bool = False) -> Status:
        """Return the workers with their load, the orchestrators, and the queue.

        With `examine_redis`, it also says whether Redis can keep every write.
        """
        return self._api.status(examine_redis)

    def gc(self) -> Json:
        """Have a worker delete the blocks, images and volumes that nothing needs. Return counts.

        It is safe beside running work. Raises `Failure` if no worker or no store answers.
        """
        return self._api.collect_garbage()

    def verify(self) -> Verified:
        """Have a worker read every stored block that is needed, and return what is damaged."""
        return self._api.verify()

    def disk_usage(self) -> DiskUsage:
        """Return what takes room in the store, and on the engine of the worker that answers."""
        return self._api.disk_usage()


def _connect(url: str | None, token: str | None, report: Report, sdk_client: Any) -> Api:
    """Return the `Api` for the arguments of a `Client`. Only the way that is taken is imported."""
    service_url = url if url else settings.get("FUMEHOOD_URL")
    if url and not url.startswith(("http://", "https://")):
        service_url = None
    if not service_url:
        from fumehood.orchestrator.service import service

        return service.connect(url, report, sdk_client)
    if sdk_client is not None:
        raise InvalidInput("a service asks its own model; unset FUMEHOOD_URL to use another")
    from fumehood.orchestrator.api.http.remote_api import RemoteApi

    return RemoteApi(service_url, (token or settings.get("FUMEHOOD_TOKEN") or "").strip(), report)


def _check_is_synchronous(sdk_client: Any) -> None:
    """Raise `InvalidInput` unless this is one of the synchronous clients of Anthropic's SDK."""
    messages = getattr(sdk_client, "messages", None)
    if not hasattr(messages, "stream") or "Async" in type(messages).__name__:
        raise InvalidInput("anthropic must be one of the SDK's synchronous clients")
