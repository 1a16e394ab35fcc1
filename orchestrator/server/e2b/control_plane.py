"""The routes of E2B's control plane that make, list, change and end sandboxes and snapshots."""

import concurrent.futures
import contextlib
import datetime
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from urllib.parse import parse_qsl, unquote

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.server.e2b import e2b_doors, lifetimes, refusals, templates
from fumehood.orchestrator.server.e2b.control_bodies import (
    NetworkWishes,
    NewSandbox,
    SandboxChange,
    refuse_memory,
)
from fumehood.orchestrator.server.e2b.e2b_doors import E2bJob
from fumehood.orchestrator.server.e2b.filesystem import timestamp
from fumehood.orchestrator.server.e2b.lifetimes import E2bSandbox
from fumehood.orchestrator.server.e2b.refusals import WrongState
from fumehood.orchestrator.server.e2b.templates import Template
from fumehood.sandbox.config.values import MIB, quoted
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import Failure, InvalidInput, Json, Missing

T = TypeVar("T")
# The SDKs turn features on by the version of E2B's own agent. This one has all that are served.
_AGENT_VERSION = "0.6.4"
# This fails if the image lacks a user. Otherwise it gives them /workspace, if that is empty.
_PREPARE_FOR_USER = 'id "$0" || exit; [ -n "$(ls -A /workspace)" ] || chown "$0:" /workspace; true'
_MAX_PAGE = 100
_FORKS_AT_ONCE = 8


def _change_of(job: E2bJob) -> SandboxChange:
    """Return a request's body. Raises `NotServed` if it asks for what is not served."""
    change = SandboxChange.parse(job.given_fields)
    change.refuse_other_fields()
    if change.memory:
        refuse_memory(job.visit.connection.headers)
    return change


def _id_of(job: E2bJob) -> str:
    """Return the id of the sandbox in a request's path."""
    return str(job.visit.connection.path_params["sandbox"])


def _connection_to(job: E2bJob, sandbox: E2bSandbox) -> Json:
    """Return what a client needs to use a sandbox. Only a token that may use it gets the keys."""
    token = job.visit.token
    keys = {
        "envdAccessToken": e2b_doors.access_key(token, sandbox.id),
        "trafficAccessToken": e2b_doors.traffic_key(token, sandbox.id),
    }
    connection = _identity_of(sandbox) | {"domain": job.domain}
    return connection | keys if "use" in token.info.scopes else connection


def _identity_of(sandbox: E2bSandbox) -> Json:
    """Return the fields that every description of a sandbox has."""
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template,
        "alias": sandbox.alias,
        "clientID": "fumehood",
        "envdVersion": _AGENT_VERSION,
    }


def _description_of(sandbox: E2bSandbox, policy: Policy) -> Json:
    """Return a sandbox as E2B lists it."""
    ends_at = timestamp(sandbox.ends_at) if sandbox.ends_at else None
    return _identity_of(sandbox) | {
        "startedAt": timestamp(sandbox.started_at),
        "endAt": ends_at or timestamp(sandbox.started_at),
        "cpuCount": max(round(policy.cpus), 1),
        "memoryMB": policy.memory // MIB,
        "diskSizeMB": policy.disk // MIB,
        "state": "paused" if sandbox.is_paused else "running",
        "pausedRetentionSeconds": sandbox.retention,
        "expiresAt": ends_at if sandbox.is_paused else None,
        "metadata": sandbox.metadata,
    }


@contextlib.contextmanager
def _making(job: E2bJob, sandbox: E2bSandbox) -> Iterator[None]:
    """Delete a sandbox if the block that makes it fails. If this server dies, a timer does."""
    backend = job.visit.backend
    lifetimes.reserve(backend, sandbox)
    try:
        yield
    except BaseException:
        lifetimes.kill(backend, sandbox.id)
        raise


def _start(job: E2bJob, sandbox: E2bSandbox) -> E2bSandbox:
    """Give a new sandbox its container, begin its time, and return its record."""
    backend = job.visit.backend
    backend.ledger.set_keeping(sandbox.id, keeping=Keeping.parse({"labels": {"e2b": "sandbox"}}))
    if sandbox.has_root:
        look_up = requests.RunProgram(argv=("sh", "-c", _PREPARE_FOR_USER, sandbox.user))
        if job.service.sandboxes.exec(sandbox.id, look_up, stop=job.stop).exit_code:
            sandbox = sandbox.replace(user="root")
    else:
        backend.calls.call(sandbox.id, protocol.Call(protocol.Survey()), stop=job.stop).checked()
    backend.e2b.publish_id(sandbox.id)
    return lifetimes.run_for(backend, sandbox.known_to(job.visit.token.info.id), sandbox.timeout)


def create(job: E2bJob) -> Json:
    """Make a sandbox from a template. A request with the same Idempotency-Key gets the same one."""
    visit, backend = job.visit, job.visit.backend
    asked = NewSandbox.parse(job.given_fields)
    asked.check()
    if asked.auto_pause_memory:
        refuse_memory(visit.connection.headers)
    job.status = 201
    key = visit.connection.headers.get("Idempotency-Key")
    if not key:
        return _connection_to(job, _create(job, lifetimes.new_id(), asked))
    proof = visit.token.derive(f"e2b create {key} {asked.model_dump_json()}")
    sandbox_id = f"i{hashlib.sha256(proof.encode()).hexdigest()[:24]}"
    with backend.lock(f"e2b-making-{sandbox_id}", "waiting for an earlier try of this request"):
        earlier = lifetimes.find(backend, sandbox_id)
        if earlier and earlier.started_at:
            return _connection_to(job, earlier)
        lifetimes.kill(backend, sandbox_id)
        return _connection_to(job, _create(job, sandbox_id, asked))


def _create(job: E2bJob, sandbox_id: str, asked: NewSandbox) -> E2bSandbox:
    """Make and start a sandbox with an id, and return its record."""
    backend, tenant, user = job.visit.backend, job.visit.tenant, job.visit.token.info.user
    backend.ensure_ready_for_work()
    template = templates.get(backend, asked.template)
    network = asked.network.replace(allow_internet_access=asked.allow_internet_access)
    policy = templates.first_policy().with_default_image()
    if template.id == templates.CODE_INTERPRETER:
        policy = policy.replace(packages=tuple(each for each in tenant.packages if each != "*"))
    if template.sandbox:
        policy = backend.sandboxes.get(template.sandbox).policy.without("public_hosts_only")
    policy = policy.layered_with(Policy.parse({"env": asked.env_vars, **asked.limits()}))
    policy = policy.replace(allow=network.hosts(tenant), root=tenant.root)
    if not tenant.root:
        policy = policy.replace(services=tuple(each.replace(user=None) for each in policy.services))
    sandbox = E2bSandbox(
        id=sandbox_id,
        template=template.id,
        alias=asked.template,
        metadata=asked.metadata,
        timeout=asked.timeout,
        pauses_at_end=asked.auto_pause,
        resumes_on_traffic=asked.auto_resume.get("enabled", False),
        retention=asked.paused_retention_seconds,
        has_public_ports=network.allow_public_traffic,
        has_root=tenant.root,
        user=template.user if tenant.root else lifetimes.USER,
        cwd=template.cwd,
    )
    with _making(job, sandbox):
        if template.sandbox:
            backend.sandboxes.fork(template.sandbox, sandbox_id, "named", user, None, policy, True)
        else:
            backend.sandboxes.create(sandbox_id, "named", policy, user)
        return _start(job, sandbox)


def describe(job: E2bJob) -> Json:
    """Describe a sandbox."""
    sandbox = lifetimes.get(job.visit.backend, _id_of(job))
    policy = job.visit.backend.sandboxes.get(sandbox.id).policy
    ending = "pause" if sandbox.pauses_at_end else "kill"
    details = {
        "allowInternetAccess": bool(policy.allow),
        "network": {"allowPublicTraffic": sandbox.has_public_ports, "allowOut": policy.allow},
        "lifecycle": {"autoResume": sandbox.resumes_on_traffic, "onTimeout": ending},
        **({"pauseMode": "filesystem"} if sandbox.is_paused else {}),
    }
    return _description_of(sandbox, policy) | _connection_to(job, sandbox) | details


def _page_of(job: E2bJob, items: Sequence[T], place_of: Callable[[T], float]) -> list[T]:
    """Return the page that a request asks for, of items that go by `place_of`, from low to high."""
    query = job.visit.connection.query_params
    try:
        limit = min(max(int(query.get("limit", _MAX_PAGE)), 1), _MAX_PAGE)
        after = float(query.get("nextToken") or "-inf")
    except ValueError:
        raise InvalidInput("limit must be a number, and nextToken from an earlier page") from None
    rest = sorted((item for item in items if place_of(item) > after), key=place_of)
    if len(rest) > limit:
        job.reply_headers["x-next-token"] = repr(place_of(rest[limit - 1]))
    return rest[:limit]


def list_sandboxes(job: E2bJob) -> list[Json]:
    """List the sandboxes that match a request's query. The first route has only running ones."""
    backend, query = job.visit.backend, job.visit.connection.query_params
    is_paged = job.visit.connection.scope["path"].startswith("/v2/")
    usual_states = "running,paused" if is_paged else "running"
    states = (",".join(query.getlist("state")) or usual_states).split(",")
    wanted = {unquote(name): unquote(text) for name, text in parse_qsl(query.get("metadata", ""))}
    try:
        since = datetime.datetime.fromisoformat(query.get("startedAfter", "1970-01-01T00:00:01Z"))
    except ValueError:
        raise InvalidInput("startedAfter must be a date and a time") from None
    records = {record.name: record for record in backend.sandboxes.all()}
    matching = [
        sandbox
        for sandbox in lifetimes.all_of(backend)
        if sandbox.id in records and sandbox.started_at >= since.timestamp()
        if ("paused" if sandbox.is_paused else "running") in states
        if wanted.items() <= sandbox.metadata.items()
        if query.get("template") in (None, sandbox.template, sandbox.alias)
    ]
    if is_paged:
        direction = 1 if query.get("order") == "asc" else -1
        matching = _page_of(job, matching, lambda sandbox: direction * sandbox.started_at)
    return [_description_of(sandbox, records[sandbox.id].policy) for sandbox in matching]


def kill(job: E2bJob) -> None:
    """Delete a sandbox and its files."""
    with lifetimes.changing(job.visit.backend, _id_of(job)) as sandbox:
        lifetimes.kill(job.visit.backend, sandbox.id)


@contextlib.contextmanager
def _changing_running(job: E2bJob) -> Iterator[E2bSandbox]:
    """Yield the record of a job's sandbox, under its lock. Raises `WrongState` if it is paused."""
    with lifetimes.changing(job.visit.backend, _id_of(job)) as sandbox:
        if sandbox.is_paused:
            raise WrongState(f"the sandbox {sandbox.id} is paused")
        yield sandbox


def set_timeout(job: E2bJob) -> None:
    """Have a sandbox end so many seconds from now."""
    seconds = _change_of(job).timeout
    with _changing_running(job) as sandbox:
        lifetimes.run_for(job.visit.backend, sandbox, seconds)


def refresh(job: E2bJob) -> None:
    """Have a sandbox last for at least so many more seconds."""
    seconds = _change_of(job).duration
    with _changing_running(job) as sandbox:
        lifetimes.run_for(job.visit.backend, sandbox, seconds, may_shorten=False)


def pause(job: E2bJob) -> None:
    """Save a sandbox's files, and end its processes."""
    retention = _change_of(job).paused_retention_seconds
    with _changing_running(job) as sandbox:
        kept = sandbox.replace(retention=retention or sandbox.retention)
        lifetimes.pause(job.visit.backend, kept)


def connect(job: E2bJob) -> Json:
    """Resume a sandbox if it is paused, and have it last for at least the request's timeout."""
    backend = job.visit.backend
    change = _change_of(job)
    with lifetimes.changing(backend, _id_of(job)) as sandbox:
        if sandbox.is_paused:
            job.status = 201
            limits = Policy.parse(change.limits())
            backend.sandboxes.change_policy(backend.sandboxes.get(sandbox.id), limits)
            backend.calls.call(sandbox.id, protocol.Call(protocol.Survey())).checked()
        if change.auto_pause is not None:
            sandbox = sandbox.replace(pauses_at_end=change.auto_pause)
        known = sandbox.known_to(job.visit.token.info.id)
        running = lifetimes.run_for(backend, known, change.timeout, may_shorten=False)
        return _connection_to(job, running)


def change_network(job: E2bJob) -> None:
    """Give a sandbox other hosts to reach. If they differ, its processes end."""
    backend = job.visit.backend
    hosts = NetworkWishes.parse(job.given_fields).hosts(job.visit.tenant)
    with _changing_running(job) as sandbox:
        old = backend.sandboxes.get(sandbox.id).policy
        if set(hosts) != set(old.allow):
            backend.sandboxes.replace_policy(sandbox.id, old, old.replace(allow=hosts))


def fork(job: E2bJob) -> list[Json]:
    """Start copies of a sandbox's files."""
    backend = job.visit.backend
    change = _change_of(job)
    source = lifetimes.get(backend, _id_of(job))
    checkpoint = backend.sandboxes.save(source.id).head
    fresh = source.replace(timeout=change.timeout, is_paused=False, started_at=0, tokens=[])

    def fork_one(sandbox_id: str) -> Json:
        """Start one copy, and return its "sandbox" or else its "error"."""
        copy = fresh.replace(id=sandbox_id)
        request = requests.ForkSandbox(name=sandbox_id, checkpoint=checkpoint)
        try:
            with _making(job, copy):
                job.service.sandboxes.fork(source.id, request)
                return {"sandbox": _connection_to(job, _start(job, copy))}
        except Failure as failure:
            return {"error": {"code": refusals.status_of(failure), "message": str(failure)}}

    job.status = 201
    with concurrent.futures.ThreadPoolExecutor(_FORKS_AT_ONCE) as pool:
        return list(pool.map(fork_one, (lifetimes.new_id() for _ in range(change.count))))


def _snapshot_info(snapshot: Template) -> Json:
    """Return a snapshot as E2B describes it."""
    return {"snapshotID": next(iter(snapshot.names), snapshot.id), "names": snapshot.names}


def take_snapshot(job: E2bJob) -> Json:
    """Keep a sandbox's files as a template, while the sandbox goes on."""
    backend = job.visit.backend
    name = _change_of(job).name
    source = lifetimes.get(backend, _id_of(job))
    snapshot_id = templates.new_id()
    snapshot = Template(
        id=snapshot_id,
        sandbox=snapshot_id,
        names=[templates.tagged(name)] if name else [],
        snapshot_of=source.id,
        user=source.user,
        cwd=source.cwd,
    )
    keeping = Keeping.parse({"labels": {"e2b": "snapshot"}})
    job.service.sandboxes.fork(source.id, requests.ForkSandbox(name=snapshot_id, keeping=keeping))
    with backend.sandboxes.removed_on_failure(snapshot_id):
        templates.publish(backend, snapshot)
    job.status = 201
    return _snapshot_info(snapshot)


def list_snapshots(job: E2bJob) -> list[Json]:
    """List the snapshots, the newest first: all, or those of one sandbox or of one name."""
    query = job.visit.connection.query_params
    name = query.get("name")
    matching = [
        template
        for template in templates.all_of(job.visit.backend)
        if template.snapshot_of and query.get("sandboxID") in (None, template.snapshot_of)
        if not name or name == template.id or templates.tagged(name) in template.names
    ]
    return list(map(_snapshot_info, _page_of(job, matching, lambda snapshot: -snapshot.created)))


def delete_template(job: E2bJob) -> None:
    """Delete a template or a snapshot."""
    name = job.visit.connection.path_params["template"]
    template = templates.find(job.visit.backend, name)
    if not template or not template.sandbox:
        raise Missing(f"the template {quoted(name)} was not found")
    templates.delete(job.visit.backend, template)


def find_template(job: E2bJob) -> Json:
    """Say which template has a name."""
    template = templates.get(job.visit.backend, job.visit.connection.path_params["template"])
    return {"templateID": template.id, "public": False}
