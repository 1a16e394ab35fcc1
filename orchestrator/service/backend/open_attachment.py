"""The caller's end of a visit to a live sandbox: a process, a connection or a hold."""

import contextlib
import json
import secrets
import threading
import time
from typing import NamedTuple

from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import Hold, Visit, Welcome
from fumehood.sandbox.queue.connection import Connection
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.sandbox.queue.streams import Stream
from fumehood.sandbox.queue.streams import StreamBroken as StreamBroken
from fumehood.tools.result import Failure

_ANSWER_SECONDS, _OPEN_SECONDS = 5, 600


class Visiting(NamedTuple):
    """A visit that has begun. Closing its stream ends it."""

    stream: Stream
    name: str


class Visits:
    """The `visits` of a `Backend`. An open one keeps its sandbox from parking by itself."""

    def __init__(self, db: Connection, ledger: Ledger, calls: Calls) -> None:
        self._db, self._ledger, self._calls = db, ledger, calls

    def begin(self, sandbox: str, visit: Visit) -> Visiting:
        """A sandbox with no container gets one first. Raises `Failure`."""
        deadline = time.monotonic() + _OPEN_SECONDS
        while not (visiting := self._try(sandbox, visit)):
            if time.monotonic() > deadline:
                raise Failure(f"The sandbox {sandbox} did not open within {_OPEN_SECONDS} s.")
            if self._ledger.is_busy(sandbox):  # a call of ours would wait behind that one
                time.sleep(0.1)
            else:
                self._calls.call(sandbox, protocol.Call(protocol.Survey())).checked()
        return visiting

    def _try(self, sandbox: str, visit: Visit) -> Visiting | None:
        name, deadline = f"visit-{secrets.token_hex(8)}", time.monotonic() + _ANSWER_SECONDS

        def check() -> None:
            if not stream.traffic and time.monotonic() > deadline:
                raise StreamBroken("The worker does not answer.")

        with contextlib.ExitStack() as undo, contextlib.suppress(StreamBroken):
            stream = undo.enter_context(Stream(self._db, name, "caller", check, is_first=True))
            if self._ledger.knock(sandbox, what="visit", visit=name, writes=visit["op"] == "spawn"):
                stream.send(json.dumps(visit).encode())
                welcome: Welcome = json.loads(stream.receive() or b"")
                if refusal := welcome["refusal"]:
                    raise Failure(refusal, "tool_failed")
                if welcome["is_open"]:
                    undo.pop_all()
                    return Visiting(stream, name)
        return None

    def kill(self, sandbox: str, visiting: Visiting) -> None:
        """End all that a visit started. Its stream then tells how it ended."""
        self._ledger.knock(sandbox, what="cancel", visit=visiting.name, writes=False)

    def hold(self, sandbox: str, until: threading.Event) -> threading.Thread:
        """In a thread, keep a sandbox from parking whenever it is live, on whichever worker."""

        def keep() -> None:
            while not until.is_set():
                with contextlib.suppress(Failure):
                    if visiting := self._try(sandbox, Hold(op="hold")):
                        with visiting.stream as stream:
                            while not stream.is_broken and not until.wait(0.2):
                                pass
                until.wait(1)

        (thread := threading.Thread(target=keep, name="hold", daemon=True)).start()
        return thread
