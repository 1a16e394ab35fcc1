"""Opens the caller's end of an attachment to a sandbox: a program, a connection or a keep-open."""

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator

from fumehood.orchestrator.service.backend.calls import Calls
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import (
    AttachRequest,
    KeepOpen,
    Opening,
    SaveNow,
    SpawnProgram,
    Welcome,
)
from fumehood.sandbox.queue.caller_ledger import CallerLedger
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.streams import Stream, StreamBroken
from fumehood.tools.result import Failure

# A worker gets this long to join an attachment's stream.
_ANSWER_SECONDS = 5
_LEASE_CHECK_SECONDS = 1
# A sandbox gets this long to have a container to attach to.
_OPEN_SECONDS = 600
_RENEWALS_IN_A_LEASE = 4


class OpenAttachment(Stream):
    """Carries the messages of one attachment. Closing this stream ends the attachment."""

    def __init__(self, db: Database, ledger: CallerLedger, sandbox: str) -> None:
        self.name = f"attachment-{secrets.token_hex(8)}"
        self._ledger = ledger
        self._sandbox = sandbox
        self._answer_due = time.monotonic() + _ANSWER_SECONDS
        # The worker serves the attachment under the lease with this token.
        self.lease_token = ""
        self._has_lost_lease = False
        self._lease_check_due = time.monotonic() + _LEASE_CHECK_SECONDS
        super().__init__(db, self.name, "caller", self._check_worker_answers, is_first=True)

    def _check_worker_answers(self) -> None:
        """Raise `StreamBroken` if the worker has not joined the stream in time, or is lost."""
        if not self.traffic and time.monotonic() > self._answer_due:
            raise StreamBroken("The worker does not answer.")
        if self.lease_token and time.monotonic() > self._lease_check_due:
            self._lease_check_due = time.monotonic() + _LEASE_CHECK_SECONDS
            if self._has_lost_lease:
                raise StreamBroken("The sandbox's worker was lost.")
            # The stream gets until the next check to bring its last messages.
            self._has_lost_lease = not self._ledger.check_lease(
                self._sandbox, token=self.lease_token
            )

    def kill(self) -> None:
        """Kill every process that the attachment started. Its last message says how that ended."""
        self._ledger.notify_attachment(
            self._sandbox, what="cancel", attachment=self.name, writes=False
        )


class Attachments:
    """Opens attachments to sandboxes. An open one keeps its sandbox from parking by itself."""

    def __init__(self, db: Database, ledger: CallerLedger, calls: Calls) -> None:
        self._db = db
        self._ledger = ledger
        self._calls = calls

    def open(self, sandbox: str, request: AttachRequest) -> OpenAttachment:
        """Attach to a sandbox, which first gets a container if it has none. Raises `Failure`."""
        deadline = time.monotonic() + _OPEN_SECONDS
        while True:
            if attachment := self.open_if_live(sandbox, request):
                return attachment
            if time.monotonic() > deadline:
                raise Failure(f"The sandbox {sandbox} did not open within {_OPEN_SECONDS} s.")
            if self._ledger.is_busy(sandbox):  # A call of ours would wait behind that one.
                time.sleep(0.1)
            else:
                self._calls.call(sandbox, protocol.Call(protocol.Survey())).checked()

    def open_if_live(self, sandbox: str, request: AttachRequest) -> OpenAttachment | None:
        """Attach to a sandbox, or return None if it has no container or its worker is silent.

        Raises `Failure` if the worker refuses.
        """
        with contextlib.ExitStack() as on_failure, contextlib.suppress(StreamBroken):
            attachment = on_failure.enter_context(OpenAttachment(self._db, self._ledger, sandbox))
            writes = isinstance(request, SpawnProgram)
            attachment.lease_token = self._ledger.notify_attachment(
                sandbox, what="attach", attachment=attachment.name, writes=writes
            )
            if not attachment.lease_token:
                return None
            attachment.send(json.dumps(Opening(request=request).model_dump()).encode())
            welcome = Welcome.parse(json.loads(attachment.receive() or b""))
            if welcome.refusal:
                raise Failure(welcome.refusal, "tool_failed")
            if welcome.is_open:
                on_failure.pop_all()
                return attachment
        return None

    def save_beside_call(self, sandbox: str) -> None:
        """Have a busy sandbox's worker save what others have written, and wait for that."""
        if attachment := self.open_if_live(sandbox, SaveNow()):
            with attachment, contextlib.suppress(StreamBroken):
                attachment.receive()

    @contextlib.contextmanager
    def keep_open(self, sandbox: str) -> Iterator[None]:
        """Mark a sandbox as in use for a block, and keep it from parking whenever it is live."""
        token = secrets.token_hex(8)
        over = threading.Event()
        pid = os.getpid()
        lease_seconds = self._ledger.keep_open(sandbox, token=token)

        def renew_mark() -> None:
            """Keep renewing the sandbox's mark of being in use, until `over` is set."""
            while not over.wait(lease_seconds / _RENEWALS_IN_A_LEASE):
                with contextlib.suppress(Failure):
                    self._ledger.keep_open(sandbox, token=token)

        threads = [
            threading.Thread(target=renew_mark, name="keep-open", daemon=True),
            threading.Thread(target=self._stay_attached, args=(sandbox, over), daemon=True),
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            over.set()
            for thread in threads:
                thread.join()
            if pid == os.getpid():  # A forked child leaves its parent's mark.
                with contextlib.suppress(Failure):
                    self._ledger.keep_open(sandbox, token=token, release=True)

    def _stay_attached(self, sandbox: str, over: threading.Event) -> None:
        """Until `over` is set, keep an idle attachment to a sandbox, on whichever worker has it."""
        while not over.is_set():
            with contextlib.suppress(Failure):
                if attachment := self.open_if_live(sandbox, KeepOpen()):
                    with attachment:
                        while not attachment.is_broken and not over.is_set():
                            over.wait(0.2)
            over.wait(1)
