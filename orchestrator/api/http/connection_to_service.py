"""Sends requests to a service over httpx, and sends them again when a server is lost."""

import contextlib
import json
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import httpx

from fumehood.orchestrator.api.http import frames, wire_errors
from fumehood.orchestrator.api.http.frames import Frame
from fumehood.orchestrator.api.http.routes import FRAMES, ROUTES, Route, check_names
from fumehood.orchestrator.api.http.wire_errors import ErrorReply, RateLimited
from fumehood.orchestrator.api.interface import Report
from fumehood.orchestrator.api.requests import ApiRequest
from fumehood.sandbox.config.models import validate
from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import Failure, InvalidInput

T = TypeVar("T")
# A server that has sent nothing for this long is taken to be lost.
SILENCE_SECONDS = 4.5 * frames.PING_SECONDS
_TIMEOUT = httpx.Timeout(SILENCE_SECONDS, connect=10)
# An address that has never answered is more likely wrong than down, so it gets only this long.
_FIRST_CONTACT_SECONDS = 3
_RETRY_PAUSE_SECONDS = 0.2
# A proxy answers with these when it has no server to pass a request to, or loses it.
_PROXY_STATUSES = (502, 503, 504)


class ServerLost(Exception):
    """No server has answered, or its reply broke off."""

    def __init__(self, cause: object, was_sent: bool = True) -> None:
        """Take the `cause`, and whether a server may have got the request."""
        super().__init__(str(cause) or type(cause).__name__)
        self.was_sent = was_sent


class Question(NamedTuple):
    """One request, which keeps its key however often it is sent."""

    route: Route
    # This is the path, with any query string.
    target: str
    body: bytes
    key: str


def question(action: str, *names: str, request: ApiRequest | None = None) -> Question:
    """Return the request for an action. `names` are the parameters of its path, in order.

    Raises `Missing` for a name that nothing can have.
    """
    route = ROUTES[action]
    check_names(names)
    target = route.path.format(**dict(zip(route.parameters, names, strict=True)))
    fields = request.model_dump(exclude_unset=True) if request else {}
    body = b""
    if route.has_query:
        given = {name: value for name, value in fields.items() if value is not None}
        target += "?" * bool(given) + urlencode(given, doseq=True, errors="surrogateescape")
    elif request:
        body = json.dumps(fields, allow_nan=False).encode()
    return Question(route, target, body, secrets.token_hex(16))


def value_of(route: Route, body: bytes) -> Any:
    """Return the value in the JSON of a reply, as the type that its route names."""
    fields = json.loads(body)
    return (
        validate(route.reply, fields[route.field] if route.field else fields)
        if route.reply
        else None
    )


class ServiceConnection:
    """The connections to one service, under one token. Threads and forked children may share it."""

    def __init__(self, url: str, token: str, report: Report) -> None:
        """Check the address and the token, and connect only when that is needed."""
        if not re.fullmatch(r"https?://[^\s/?#@]+[^\s?#]*", url):
            raise InvalidInput(f"FUMEHOOD_URL must be like https://example.com, not {quoted(url)}")
        if not re.fullmatch(r"[!-~]+", token):
            raise InvalidInput("set FUMEHOOD_TOKEN to a token from `fumehood token add`")
        self.url = url.rstrip("/")
        self.report = report
        self.retry_timeout = 30.0
        self._token = token
        self._has_answered = False
        self._clients_by_pid: dict[int, httpx.Client] = {}
        self._session_start = secrets.token_hex(8)

    def headers(self, key: str) -> dict[str, str]:
        """Return the headers of a request with a key. A forked child has a session of its own."""
        return {
            "Authorization": f"Bearer {self._token}",
            "Fumehood-Session": f"{self._session_start}-{os.getpid()}",
            "Idempotency-Key": key,
        }

    def _client(self) -> httpx.Client:
        """Return this process's pool of connections."""
        pid = os.getpid()
        if pid not in self._clients_by_pid:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
            # Loading the certificates takes a while, so that is left out where there is no TLS.
            verify = self.url.startswith("https:")
            client = httpx.Client(timeout=_TIMEOUT, limits=limits, verify=verify)
            self._clients_by_pid.setdefault(pid, client)
        return self._clients_by_pid[pid]

    def retrying(self, attempt: Callable[[], T], is_in_doubt_if_sent: bool = False) -> T:
        """Call `attempt` until no server is lost during it, and return its value.

        Raises `Failure` once the service has been away for `retry_timeout` seconds.
        """
        away_since = None
        was_sent = False
        while True:
            began = time.monotonic()
            try:
                return attempt()
            except (ServerLost, RateLimited) as error:
                now = time.monotonic()
                if away_since is None or now - began > SILENCE_SECONDS + frames.PING_SECONDS:
                    away_since = now
                was_sent |= isinstance(error, ServerLost) and error.was_sent
                limit = self.retry_timeout if self._has_answered else _FIRST_CONTACT_SECONDS
                if now - away_since > min(limit, self.retry_timeout):
                    raise self._given_up(error, was_sent and is_in_doubt_if_sent) from None
                time.sleep(_RETRY_PAUSE_SECONDS)

    def _given_up(self, error: Exception, is_in_doubt: bool) -> Failure:
        """Return the failure for a request that no server has answered."""
        message = f"Cannot use the service at {self.url}. Check FUMEHOOD_URL. ({error})"
        if is_in_doubt:
            return Failure(f"{message} The request may have been carried out.", "outcome_unknown")
        return error if isinstance(error, Failure) else Failure(message)

    def error_in(self, status: int, body: bytes) -> Exception:
        """Return the exception for a reply whose status is not 200."""
        try:
            reply = validate(ErrorReply, json.loads(body))
        except ValueError:
            if status in _PROXY_STATUSES:
                return ServerLost(f"its proxy answered with the status {status}")
            return Failure(f"{self.url} answered with the status {status}. Is it fumehood's?")
        self._has_answered = True
        error = wire_errors.decode(reply)
        return ServerLost(error) if isinstance(error, wire_errors.ServerStopping) else error

    @contextlib.contextmanager
    def sent(
        self, asked: Question, content: Iterable[bytes] | None = None
    ) -> Iterator[httpx.Response]:
        """Send a request once, and yield its response if that has the status 200.

        Raises the reply's error, or `ServerLost`, also if reading the response fails in the block.
        """
        headers = self.headers(asked.key)
        headers["Accept"] = FRAMES
        headers["Content-Type"] = asked.route.takes or "application/json"
        url = self.url + asked.target
        try:
            with self._client().stream(
                asked.route.method, url, headers=headers, content=content or asked.body
            ) as response:
                if response.status_code != 200:
                    raise self.error_in(response.status_code, response.read())
                self._has_answered = True
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ServerLost(error, was_sent=False) from None
        except httpx.TransportError as error:
            raise ServerLost(error) from None
        except httpx.InvalidURL as error:
            raise InvalidInput(f"the request has no valid address: {error}") from None

    @contextlib.contextmanager
    def frames_of(
        self, asked: Question, content: Iterable[bytes] | None = None
    ) -> Iterator[Iterator[Frame]]:
        """Send a request once, and yield the frames of its reply, as `heeded` gives them."""
        with self.sent(asked, content) as response:
            if response.headers.get("Content-Type") == FRAMES:
                yield self.heeded(frames.split(response.iter_raw()))
            else:
                yield iter([(frames.REPLY, response.read())])

    def heeded(self, all_frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield frames, but report progress and raise errors. The last one is a REPLY."""
        remaining = iter(all_frames)
        for kind, payload in remaining:
            if kind == frames.REPORT:
                self.report(json.loads(payload))
            elif kind == frames.ERROR:
                raise self.error_in(200, payload)
            elif kind == frames.REPLY:
                next(remaining, None)  # Reading to the end lets the connection be used again.
                yield kind, payload
                return
            elif kind != frames.PING:
                yield kind, payload
        raise ServerLost("the reply broke off")

    def answer(self, asked: Question, on_frame: Callable[[Frame], None] = lambda _: None) -> Any:
        """Send a request until it is answered, and return the value of its reply."""

        def attempt() -> Any:
            """Send the request once, and return the value of its reply."""
            with self.frames_of(asked) as reply:
                return value_of(asked.route, last_payload(reply, on_frame))

        return self.retrying(attempt, is_in_doubt_if_sent=asked.route.repeat != "free")

    def ask(self, action: str, *names: str, request: ApiRequest | None = None) -> Any:
        """Make the request for an action, send it, and return the value of its reply."""
        return self.answer(question(action, *names, request=request))

    def close(self) -> None:
        """Close this process's connections. A later request opens new ones."""
        if client := self._clients_by_pid.pop(os.getpid(), None):
            client.close()


def last_payload(reply: Iterable[Frame], on_frame: Callable[[Frame], None]) -> bytes:
    """Return the payload of a reply's REPLY frame, after passing each other one to `on_frame`."""
    for kind, payload in reply:
        if kind == frames.REPLY:
            return payload
        on_frame((kind, payload))
    raise ServerLost("the reply broke off")


@contextlib.contextmanager
def repeating(step: Callable[[], object], seconds: float) -> Iterator[None]:
    """During a block, have a thread call `step` again and again, with a pause of `seconds`."""
    is_over = threading.Event()

    def repeat() -> None:
        """Call `step` until the block is over. A failure is left to the block's own requests."""
        while not is_over.wait(seconds):
            with contextlib.suppress(Failure):
                step()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
