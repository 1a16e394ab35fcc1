"""Holds one sandbox under a lease: takes its calls in order, runs them, and commits each result."""

import functools
import json
import logging
import threading
import time
from dataclasses import replace
from typing import Any

import redis

from fumehood.sandbox import jobs, keys, operations, wording
from fumehood.sandbox.call import Call
from fumehood.sandbox.channel import Broken
from fumehood.sandbox.gate import blocked
from fumehood.sandbox.ledger import Point
from fumehood.sandbox.live import LiveSandbox
from fumehood.sandbox.session import Overdue
from fumehood.tools.result import Failure, Json, Result
from fumehood.tools.spec import BUILTIN
from fumehood.tools.text import encodable

MAX_OPENS = 5  # claims in a row that never got as far as a call
MAX_PARALLEL = 16  # stateless calls of one sandbox
log = logging.getLogger("fumehood")


class Holder:
    def __init__(self, box: LiveSandbox, token: str, opens: int) -> None:
        self.box, self.token, self._opens = box, token, opens
        self._host, self._ledger = box.host, box.host.ledger
        self.calls: dict[str, Call] = {}
        self.idle_since = time.monotonic()
        self.evicted = False  # asked to park, to make room
        self.done = False
        self._slots = threading.Semaphore(MAX_PARALLEL)

    def serve(self) -> None:
        line = jobs.Line(self._ledger.db, keys.QUEUE_NAME + self.token, jobs.run_call, dict)
        try:
            while not self.done and not self._should_park():
                try:
                    self._serve_one(line)
                except redis.RedisError:
                    time.sleep(0.1)
                    self.done |= not self._op("resync")
            for _ in range(MAX_PARALLEL):
                self._slots.acquire()
            if not self.done and self.box.is_open:
                self._conclude(Call("", {"op": "park"}, self.box, self.token), attempts=1)
        finally:
            self.box.close()
            self._op("release")

    def cancel_calls(self) -> None:
        for call in list(self.calls.values()):
            call.cancel.set()

    def revoke(self) -> None:
        self.done = True
        self.cancel_calls()
        self.box.close()

    def idle_for(self) -> float:
        return 0 if self.calls else time.monotonic() - self.idle_since

    def _should_park(self) -> bool:
        host = self._host
        return self.evicted or host.draining.is_set() or self.idle_for() > host.config.idle

    def _op(self, name: str, *arguments: object) -> Any:
        return self._ledger.op(name, self.box.name, self.token, *arguments)

    def _serve_one(self, line: jobs.Line) -> None:
        box = self.box
        # A call that begins as it arrives counts as tried, even if this worker is frozen by then.
        # With a network that would make its outcome unknown, so there it begins in a second step.
        ready = box.is_open and box.kind != "side" and not box.policy.allow
        take = self._ledger.op.command("take", box.name, self.token, int(ready))
        job_id, (reply,) = line.dequeue(take)
        if reply is None:
            self.done = True
        elif job_id:
            line.perform(job_id, reply[0], functools.partial(self._take, reply[1]))

    def _take(self, began: list[Any] | None, call_id: str, request: Json) -> None:
        if call_id in self.calls or (self._host.draining.is_set() and not began):
            return  # it stays pending, for the next holder
        call = self.calls[call_id] = Call(call_id, request, self.box, self.token)
        self._slots.acquire()
        if self.box.kind == "side" and request.get("op") != "park":
            threading.Thread(target=self._answer, args=(call, None), daemon=True).start()
        else:
            self._answer(call, began)

    def _answer(self, call: Call, began: list[Any] | None) -> None:
        try:
            refusal = self._open(call)
            if began := began or self._op("begin", call.id):
                attempts, bulk, waited = began
                call.begin(json.loads(bulk) if bulk else {})
                self._report(call, self._conclude(call, attempts, refusal), waited / 1000)
        except Exception:
            self.done = True  # the lease goes back, and the next holder counts the attempt
            log.exception("call abandoned", extra={"sandbox": self.box.name, "call": call.id})
        finally:
            self.idle_since = time.monotonic()
            del self.calls[call.id]
            self._slots.release()

    def _open(self, call: Call) -> Failure | None:
        """Start the container before the call's clock does."""
        try:
            if self._opens > MAX_OPENS:
                self.done = True
                raise Failure(f"{MAX_OPENS} workers in a row were lost while opening the sandbox.")
            if operations.needs_container(call.request):
                self.box.open(lambda text: self._op("note", text))
        except Failure as failure:
            return failure
        return None

    def _conclude(self, call: Call, attempts: int, refusal: Failure | None = None) -> Result:
        box, point = self.box, None
        try:
            result = refusal.result() if refusal else self._execute(call, attempts)
            point = self._store(call)
        except Failure as failure:
            box.close()
            call.staged = None
            result = Result.failed(failure.code, f"{failure} {self._aftermath()}")
        if call.request["op"] == "park":
            self.done = True
            box.close()
        result = self._complete(call, result, point)
        replaced = box.chain.replaced_by(point) if point and box.kind == "temporary" else []
        committed = self._op(
            "commit",
            call.id,
            json.dumps(result.to_json()),
            int(box.background or box.lost_processes),
            box.store_name or "",
            json.dumps(vars(point)) if point else "",
            *replaced,
        )
        if committed and point:
            box.chain.advance(point)
        elif not committed and box.kind != "side":
            self.revoke()  # the container holds work that never counted
        return result

    def _aftermath(self) -> str:
        outside = " What it did on the network stands." if self.box.policy.allow else ""
        return wording.ROLLED_BACK + outside

    def _execute(self, call: Call, attempts: int) -> Result:
        """Raises only where the container's state is in doubt."""
        try:
            spec = operations.spec_of(call.request)
            if attempts > 1:
                harmless = spec.repeatable if spec else call.request["op"] not in ("exec", "check")
                if call.request.get("once") or (not harmless and self.box.policy.allow):
                    return Result.failed("outcome_unknown", wording.UNKNOWN)
                if attempts > 2:
                    raise Failure(f"Two workers were lost during this call. {wording.ROLLED_BACK}")
                call.notes.append(wording.RAN_AGAIN)
                self.box.lost_processes = False
            return operations.execute(call)
        except Failure as failure:
            if call.lost_container:
                raise
            return failure.result()
        except Overdue:
            raise Failure(
                f"Timed out after {call.timeout:g} s, and the sandbox stopped answering.", "timeout"
            ) from None
        except Broken as error:
            message = f"The sandbox's container ended during the call, because {error}."
            raise Failure(
                message, "outcome_unknown" if self.box.policy.allow else "unavailable"
            ) from None
        except Exception as error:
            log.exception("call failed", extra={"sandbox": self.box.name, "call": call.id})
            raise Failure(f"The worker failed with {error!r}.") from None

    def _store(self, call: Call) -> Point | None:
        if not call.staged:
            return None
        box = self.box
        with self._host.using_store():
            name = self._host.store_name(box.store_name)
            point = box.chain.store(call.staged[0], self.token, call.id, call.label)
        box.store_name = name
        return point

    def _complete(self, call: Call, result: Result, point: Point | None) -> Result:
        box, is_tool = self.box, call.request["op"] == "tool"
        if is_tool and box.lost_processes:
            box.lost_processes = False
            if "background processes were lost" not in result.text and box.kind != "side":
                call.notes.append(wording.LOST_PROCESSES)
        network = call.network + box.take_attempts()
        refusals = [blocked(attempt) for attempt in network if not attempt["allowed"]]
        call.notes += [refusal for refusal in refusals[:3] if refusal not in result.text]
        listed = call.staged[1].changes[:200] if call.staged else []
        result = wording.finished(result, call.notes, call.limit, "spec" in call.request)
        return replace(
            result,
            network=network,
            changes=[
                [encodable(str(p))[:500] for p in c]
                for c in listed
                if type(c) is list and len(c) == 2
            ],
            checkpoint=None if box.kind == "side" else point.number if point else box.chain.head,
            seconds=round(time.monotonic() - call.began, 4),
        )

    def _report(self, call: Call, result: Result, waited: float) -> None:
        code = result.error.code if result.error else "ok"
        name = call.request.get("name") or call.request["op"]
        seconds = time.monotonic() - call.began
        tool = "custom" if call.request["op"] == "tool" and name not in BUILTIN else name
        self._host.metrics.call(tool, code, waited, seconds)
        ids = {"run": call.request.get("run"), "sandbox": self.box.name, "call": call.id}
        facts = {"tool": name, "code": code, "seconds": round(seconds, 4), "waited": waited}
        log.info("call", extra={**ids, **facts, "network": result.network or None})
