"""The callers' side of the ledger: making sandboxes, submitting calls, and reading results."""

import json
import math
import secrets
from collections.abc import Iterable, Sequence
from typing import Literal, cast

from fumehood.sandbox.config import settings
from fumehood.sandbox.contract import protocol, records
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import Kind, SandboxRecord
from fumehood.sandbox.contract.tenant import Tenant
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.sandbox.contract.traits import traits_of
from fumehood.sandbox.queue import keys, ledger_replies, tenant_records
from fumehood.sandbox.queue.connection import Command, Database
from fumehood.sandbox.queue.ledger import LANE_SUFFIXES, Ledger, ending_arguments
from fumehood.sandbox.queue.ledger_replies import CallStatus, Progress
from fumehood.tools.result import Failure, Json, Result

# This is the outcome of `CallerLedger.fork`, which says what each word means.
Forked = Literal["forked", "taken", "removed", "unknown"]

# This is the outcome of `CallerLedger.submit`, which says what each word means.
Submitted = Literal["queued", "lease_lost", "removed", "line_full", "lane_full"]

# This many sandboxes of one user may wait for a worker, and this many calls in one lane.
MAX_WAITING = 10_000


def _check_records_fit(outcome: bytes | None) -> None:
    """Raise a `denied` failure if a step found no room for its tenant's records of `apply`."""
    if outcome == b"records_full":
        raise Failure(
            "The tenant's records of `apply` are over their limit of 128 MiB. Remove sandboxes "
            "that have been applied.",
            "denied",
        )


class CallerLedger(Ledger):
    """Runs the callers' steps, which are in `ledger_callers.lua`. Threads may share it."""

    def __init__(self, db: Database, tenant: str | None = None) -> None:
        """Know sandboxes as `Ledger` does. Those of a `tenant` keep to its ceiling and quota."""
        super().__init__(db, tenant)
        # The sandboxes that are made here take turns with those of their user's other clients.
        self._client = secrets.token_hex(4)

    def tenant(self) -> Tenant:
        """Return the tenant's settings as they are now."""
        return tenant_records.read(self._db, self._tenant or DEFAULT_TENANT)

    @property
    def _has_ceiling(self) -> bool:
        """Return whether this ledger acts for a tenant other than the operator's."""
        return self._tenant not in (None, DEFAULT_TENANT)

    def check_image(self, image: str | None) -> None:
        """Raise a `denied` failure unless the tenant may have an image. A default one is free.

        The server's default image is recorded, since an orchestrator may have another or none.
        """
        if not (image and self._has_ceiling):
            return
        if image == settings.get("FUMEHOOD_IMAGE"):
            self._db("SADD", keys.DEFAULT_IMAGES, image)
        elif not self._db("SISMEMBER", keys.DEFAULT_IMAGES, image):
            self.tenant().check_image(image)

    def _encode_policy(self, policy: Policy) -> str:
        """Return a policy's JSON. Raises a `denied` failure if the tenant may not have it."""
        if self._has_ceiling:
            self.check_image(policy.image)
            policy = self.tenant().limited(policy)
        return json.dumps(policy.model_dump())

    def _quota_refusal(self) -> Failure:
        """Return the failure for a tenant that has as many sandboxes as it may."""
        tenant = self.tenant()
        wish = f"more than {tenant.max_sandboxes:,} sandboxes and runs, so remove some"
        return tenant.refusal(wish, "--max-sandboxes N")

    def count(self) -> int:
        """Return how many sandboxes count for the tenant's quota."""
        return int(self._db("SCARD", keys.TENANT_SANDBOXES + (self._tenant or DEFAULT_TENANT)))

    def create(
        self, sandbox: str, *, kind: Kind, policy: Policy, creator: str, is_exempt: bool = False
    ) -> SandboxRecord:
        """Make a sandbox and return its record. One that exists is left as it is.

        Raises a `denied` failure if its tenant may not have it, as do `set_policy` and `fork`. One
        that `is_exempt` does not count for the tenant's quota.
        """
        fields = self._op(
            "create",
            sandbox=sandbox,
            version=records.VERSION,
            kind=kind,
            is_exempt=is_exempt,
            policy=self._encode_policy(policy),
            creator=creator,
            client=self._client,
            nonce=secrets.token_hex(8),
        )
        if not fields:
            raise self._quota_refusal()
        return ledger_replies.record(sandbox, fields)

    def set_policy(self, sandbox: str, *, policy: Policy) -> None:
        """Change the policy of every lane of a sandbox, and end their leases."""
        self._op("set_policy", sandbox=sandbox, policy=self._encode_policy(policy))

    def set_keeping(self, sandbox: str, *, keeping: Keeping) -> None:
        """Replace a sandbox's labels and its time to live."""
        labels = json.dumps(keeping.label_values)
        ttl = None if keeping.ttl is None else math.ceil(keeping.ttl * 1000)
        self._op("set_keeping", sandbox=sandbox, labels=labels, ttl=ttl)

    def keep_awake(self, sandbox: str, *, until: float) -> None:
        """Keep a sandbox from being parked for idleness before a Unix time."""
        self._op("keep_awake", sandbox=sandbox, time=math.ceil(until * 1000))

    def assign(self, sandbox: str, *, worker: str) -> None:
        """Leave a sandbox to one worker, for as long as that is fit for work."""
        self._op("assign", sandbox=sandbox, worker=worker)

    def set_head(self, sandbox: str, *, checkpoint: int) -> bool:
        """Make a checkpoint a sandbox's current one.

        Returns False and changes nothing if a worker holds the sandbox, or a call waits.
        """
        return bool(self._op("set_head", sandbox=sandbox, checkpoint=checkpoint))

    def fork(
        self,
        sandbox: str,
        *,
        source: str,
        kind: Kind,
        checkpoint: int | None,
        creator: str,
        policy: Policy | None = None,
        head_only: bool = False,
        is_exempt: bool = False,
    ) -> Forked:
        """Make a sandbox that shares the checkpoints of `source`, and return "forked".

        A `checkpoint` or `policy` of None means the source's current one. With `head_only`, that
        checkpoint is the fork's first and only one. Nothing is made if the name is "taken", the
        source is "removed" or the checkpoint is "unknown". `is_exempt` is as for `create`.
        """
        # A run's check is exempt, so that it can still be graded once its image is not allowed.
        if policy is None and self._has_ceiling and not is_exempt:
            record = self.record(source)
            self.check_image(record.policy.image if record else None)
        outcome = self._op(
            "fork",
            sandbox=sandbox,
            source=source,
            kind=kind,
            checkpoint=checkpoint,
            policy=None if policy is None else self._encode_policy(policy),
            creator=creator,
            client=self._client,
            nonce=secrets.token_hex(8),
            head_only=head_only,
            is_exempt=is_exempt,
        )
        if outcome == b"over_quota":
            raise self._quota_refusal()
        _check_records_fit(outcome)
        return cast(Forked, outcome.decode())

    def share_packs(self, sandbox: str, *, source: str) -> None:
        """Keep for a sandbox all the packs that `source` uses, as if it were a fork of that."""
        self._op("share_packs", sandbox=sandbox, source=source)

    def applied(self, sandbox: str, *, target: str) -> Json | None:
        """Return the record of what a target has been given from a sandbox, or None if none."""
        stored = self._db("HGET", keys.INPUTS + self._stored(sandbox), _applied_field(target))
        return cast(Json, json.loads(stored)) if stored else None

    def set_applied(self, sandbox: str, *, target: str, record: Json) -> None:
        """Keep a record of what a target has been given from a sandbox, while that exists."""
        outcome = self._op(
            "set_applied", sandbox=sandbox, field=_applied_field(target), record=json.dumps(record)
        )
        _check_records_fit(outcome)

    def is_busy(self, sandbox: str) -> bool:
        """Return whether a lane has a call that waits or runs."""
        return bool(self._db("EXISTS", keys.PENDING + self._stored(sandbox)))

    def activity(self) -> int | None:
        """Return a count that rises with each lease, or None while a sandbox or server is busy."""
        held = [keys.HELD + worker for worker in self.worker_ids()]
        if self._db("EXISTS", keys.SERVING, keys.WAITING, *held):
            return None
        return int(self._db("HGET", keys.STACK, "opens") or 0)

    def submit(
        self,
        sandbox: str,
        calls: Sequence[Call],
        *,
        owner: str | None = None,
        durable: bool = False,
        read: Iterable[tuple[str, str]] = (),
        wait: float = 0,
    ) -> tuple[Submitted, Progress]:
        """Record calls and enqueue their RQ jobs, in one step. A known id is left as it is.

        With `owner`, that must be the token of the sandbox's run. A `durable` call's result stays
        until the run journals it. The results in `read`, each named by its sandbox and its call,
        are forgotten first. With `wait`, the same round trip waits so many seconds for the first
        call's progress.

        Returns the outcome and that progress. The outcome is "lease_lost" if `owner` is wrong,
        "removed" if the sandbox is gone, and "line_full" or "lane_full" if `MAX_WAITING` sandboxes
        or calls wait. An `Outage` has the code `outcome_unknown` if the calls may have been sent.
        """
        headers = [
            {
                "id": call.id,
                "suffix": LANE_SUFFIXES[call.lane or traits_of(call.request).lane],
                "run": call.request.run and self._stored(call.request.run),
                "description": protocol.name_of(call.request),
                "timeout": call.request.timeout,
                **({"is_upkeep": True} if isinstance(call.request, protocol.StoreHistory) else {}),
            }
            for call in calls
        ]
        requests = {
            f"request{index}": json.dumps(protocol.encode(call.request))
            for index, call in enumerate(calls, 1)
        }
        submit = self._op.command(
            "submit",
            sandbox=sandbox,
            owner=owner,
            durable=durable,
            bound=MAX_WAITING,
            read=self._join_pairs(read),
            calls=json.dumps(headers),
            **requests,
        )
        commands = [submit]
        if wait:
            commands.append(_read_command(calls[0].id, b"0", wait))
        outcome, *read_replies = self._db.retry(
            lambda: self._db.send_once(*commands, track_doubt=True)
        )
        streams = read_replies[0] if wait else None
        return outcome.decode(), ledger_replies.progress(streams, b"0")

    def progress(self, call: str, *, cursor: bytes = b"0", wait: float) -> Progress:
        """Return a call's live output and result after `cursor`, waiting up to `wait` seconds."""
        (streams,) = self._db.retry(lambda: self._db.send_once(_read_command(call, cursor, wait)))
        return ledger_replies.progress(streams, cursor)

    def check_lease(self, sandbox: str, *, token: str) -> bool:
        """Return whether a worker still holds a sandbox under a token, and is not dead."""
        return bool(self._op("check_lease", sandbox=sandbox, token=token))

    def poll(self, call: str) -> CallStatus:
        """Return how a call stands. If its worker is dead, offer its sandbox to the others."""
        return CallStatus(**json.loads(self._op("poll", call=call)))

    def answer(self, call: str, *, result: Result, force: bool) -> None:
        """Give a call a result in its worker's place.

        Without `force`, a running call is only told to stop. Forcing a call that runs in the
        workspace also ends the lease, so its changes never count.
        """
        self._op("answer", call=call, force=force, **ending_arguments(result))

    def notify_attachment(
        self, sandbox: str, *, what: Literal["attach", "cancel"], attachment: str, writes: bool
    ) -> str:
        """Ask a sandbox's worker to serve or to cancel an attachment, past any call that runs.

        Returns the token of its lease, or "" if no worker holds the sandbox. After an attachment
        that `writes`, the sandbox counts as having had processes.
        """
        token = self._op(
            "notify_attachment", sandbox=sandbox, what=what, attachment=attachment, writes=writes
        )
        return token.decode() if token else ""

    def knows(self, call: str) -> bool:
        """Return whether a call is unanswered, or has a result that is not yet forgotten."""
        return bool(self._db("EXISTS", keys.CALL + call, keys.RESULT + call))

    def unanswered(self, run: str) -> list[str]:
        """Return the ids of a run's calls that have no result, in every lane."""
        return [call.decode() for call in self._op("unanswered", run=run)]

    def pending(self, sandbox: str) -> list[str]:
        """Return the ids of all the calls that wait or run in a sandbox, in every lane."""
        lanes = (self._stored(sandbox) + suffix for suffix in LANE_SUFFIXES.values())
        found = self._db.pipeline(("LRANGE", keys.PENDING + lane, 0, -1) for lane in lanes)
        return [call.decode() for calls in found for call in calls]

    def forget(self, read: Iterable[tuple[str, str]]) -> None:
        """Delete results that were read. Each is named by its sandbox and its call."""
        if pairs := self._join_pairs(read):
            self._op("forget", read=pairs)

    def _join_pairs(self, read: Iterable[tuple[str, str]]) -> str | None:
        """Join pairs of a sandbox and a call with spaces, for Lua, or return None for no pairs."""
        return " ".join(f"{self._stored(sandbox)} {call}" for sandbox, call in read) or None

    def replace_result(self, call: str, *, result: Result) -> None:
        """Put another result in the place of one that has been read, if that is still there."""
        self._op("replace_result", call=call, result=json.dumps(result.to_json()))

    def has_uploaded(self, sandbox: str, *, tree: str) -> bool:
        """Return whether a tree was uploaded for a sandbox, or for the one that it is a fork of."""
        return bool(self._db("HEXISTS", keys.INPUTS + self._stored(sandbox), f"tree:{tree}"))

    def keep_open(self, sandbox: str, *, token: str, release: bool = False) -> float:
        """Mark a sandbox as in use by a client, or with `release` take the mark away.

        Returns the seconds after which the mark lapses, unless this is called again.
        """
        return int(self._op("keep_open", sandbox=sandbox, token=token, release=release)) / 1000


def _applied_field(target: str) -> str:
    """Return the field of a sandbox's `INPUTS` hash that records what a target was given."""
    return f"applied:{json.dumps(target)}"


def _read_command(call: str, cursor: bytes, seconds: float) -> Command:
    """Return the Redis command that waits so long for a call's progress after `cursor`."""
    # Redis takes a wait of 0 to mean for ever.
    milliseconds = max(int(seconds * 1000), 1)
    return ("XREAD", "BLOCK", milliseconds, "STREAMS", keys.RESULT + call, cursor)
