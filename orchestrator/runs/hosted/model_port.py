"""Answers the requests that someone else's agent makes to the model port of its sandbox.

Each is checked, saved and counted here, outside the sandbox, so the agent cannot turn that off.
"""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import httpx2

from fumehood.orchestrator.api import events
from fumehood.orchestrator.api.exit_codes import INFRASTRUCTURE
from fumehood.orchestrator.model import api_errors, prices, relaying, request_guard
from fumehood.orchestrator.model.formats.anthropic_messages import MessagesFormat
from fumehood.orchestrator.model.formats.model_format import MALFORMED, ModelFormat
from fumehood.orchestrator.model.formats.openai_formats import ChatFormat, ResponsesFormat
from fumehood.orchestrator.model.messages_api import ModelClient
from fumehood.orchestrator.runs.ending import Ending
from fumehood.orchestrator.runs.hosted.port_connection import PortConnection, PortRequest
from fumehood.orchestrator.runs.hosted.recorder import ModelQuestion, Recorder
from fumehood.orchestrator.runs.owned_run import OwnedRun
from fumehood.orchestrator.service.backend.calls import RunLeaseLost
from fumehood.orchestrator.service.backend.open_attachment import OpenAttachment
from fumehood.sandbox.contract.attachments import CONNECTION_WAITS, AcceptModelRequest
from fumehood.tools.result import Failure, InvalidInput, Json
from fumehood.tools.text import encodable, one_line

# Nothing else of an API is passed on. The second path is free, and no reply of the model.
_FORMATS: dict[str, ModelFormat] = {
    "/v1/messages": MessagesFormat(),
    "/v1/messages/count_tokens": MessagesFormat(),
    "/v1/responses": ResponsesFormat(),
    "/v1/responses/compact": ResponsesFormat(),
    "/v1/chat/completions": ChatFormat(),
}
_RETURNED_HEADERS = ("content-type", "retry-after", "x-should-retry", "request-id", "x-request-id")
# Further requests wait. So a budget can be passed by at most this many replies.
_MAX_AT_ONCE = 8
_RETRY_SECONDS = 0.05
# Replies that are still coming get this long to have their tokens counted.
_CLOSING_SECONDS = 2
# A program that fails after the API has been silent for so long has given up waiting for it.
_SILENT_SECONDS = 10
log = logging.getLogger("fumehood")


class RequestProblem(NamedTuple):
    """How a request to the model has failed."""

    words: str
    # Where this is false, the conversation is at fault, as when it is too long.
    is_outage: bool = True


class ModelPort:
    """Serves a run's model port from `open` until `close`, with a thread for each request."""

    def __init__(self, run: OwnedRun, model: ModelClient, recorder: Recorder) -> None:
        self._run = run
        self._model = model
        self._recorder = recorder
        self._is_closed = threading.Event()
        self._room = threading.Semaphore(_MAX_AT_ONCE)
        self._attachments: set[OpenAttachment] = set()
        self._answering: list[threading.Thread] = []
        # At this time of the monotonic clock, a request was last sent or a part of a reply came.
        self._traffic_at = time.monotonic()
        # A request has found that the run must end so.
        self.ending: Ending | None = None
        # This says how the last request failed, if it did.
        self.last_problem: RequestProblem | None = None

    def open(self) -> None:
        """Begin to accept requests, on whichever worker has the sandbox."""
        threading.Thread(target=self._accept_all, name="model-port", daemon=True).start()

    def close(self) -> None:
        """Hang up on every request, and wait briefly until what they have cost is journaled."""
        self._is_closed.set()
        was_silent = time.monotonic() - self._traffic_at > _SILENT_SECONDS
        for attachment in list(self._attachments):
            attachment.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        answering = list(self._answering)
        for thread in answering:
            thread.join(max(deadline - time.monotonic(), 0))
        if was_silent and answering and answering[-1].is_alive():
            self.last_problem = RequestProblem("the API was silent")

    def _accept_all(self) -> None:
        """Wait for one connection after another, and start a thread to answer each."""
        while not self._is_closed.is_set():
            if not self._room.acquire(timeout=_RETRY_SECONDS):
                continue
            with contextlib.ExitStack() as cleanup, contextlib.suppress(Failure):
                cleanup.callback(self._room.release)
                if connection := self._accept(cleanup):
                    arguments = (connection, cleanup.pop_all())
                    thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
                    thread.start()
                    self._answering = [*filter(threading.Thread.is_alive, self._answering), thread]
                    continue
            self._is_closed.wait(_RETRY_SECONDS)

    def _accept(self, cleanup: contextlib.ExitStack) -> PortConnection | None:
        """Return the next connection, which `cleanup` closes, or None if none can come now."""
        attachment = self._run.backend.attachments.open_if_live(self._run.id, AcceptModelRequest())
        if not attachment:
            return None
        cleanup.enter_context(attachment)
        self._attachments.add(attachment)
        cleanup.callback(self._attachments.discard, attachment)
        if self._is_closed.is_set() or attachment.receive() != CONNECTION_WAITS:
            return None
        attachment.send(CONNECTION_WAITS)
        first_message = attachment.receive()
        return PortConnection(attachment, first_message) if first_message else None

    def _serve(self, connection: PortConnection, cleanup: contextlib.ExitStack) -> None:
        """Answer a connection's request, or tell the program why not. Never raises."""
        with cleanup, contextlib.suppress(Failure, RunLeaseLost):
            try:
                self._answer(connection, connection.read_request())
            except InvalidInput as refusal:
                self._run.report(f"refused a request to the model: {one_line(str(refusal), 300)}")
                connection.refuse(400, str(refusal))
            except relaying.Unreachable as error:
                self.last_problem = RequestProblem(f"no answer came ({error})")
                if not connection.has_begun:
                    connection.refuse(502, f"the model's API gave no answer ({error})")
            except Ending as ending:
                self.ending = self.ending or ending
                self._is_closed.wait()  # The program is ended first, so it records no error.
            except (Failure, RunLeaseLost):
                raise
            except Exception as error:
                log.exception("model port failed", extra={"run": self._run.id})
                self.ending = Ending("failed", f"fumehood failed with {error!r}.", INFRASTRUCTURE)

    def _answer(self, connection: PortConnection, request: PortRequest) -> None:
        """Check a request, take a checkpoint, send the request on, and pass the reply back."""
        program = self._run.agent.program
        model_format = _FORMATS.get(request.path)
        assert program
        if request.method != "POST" or not model_format or model_format.maker not in program.makers:
            connection.refuse(404, "only requests for the model's replies are passed on")
            return
        question = self._question_in(request, model_format)
        is_free = request.path.endswith("/count_tokens")
        if not is_free:
            self._recorder.before_request(question, connection)
        self._traffic_at = time.monotonic()
        with self._sent(request, model_format, question.body) as response:
            kept = (name for name in _RETURNED_HEADERS if name in response.headers)
            headers = [(name, response.headers[name]) for name in kept]
            problem = None
            if is_free or not response.is_success:
                body = relaying.without_key(response)
                connection.begin(response.status_code, headers)
                connection.write(body)
                status = response.status_code
                problem = _problem(f"HTTP {status}", status, body.decode(errors="replace"))
            elif "text/event-stream" in response.headers.get("content-type", ""):
                problem = self._pass_stream(connection, headers, response, model_format, question)
            else:
                self._pass_whole(connection, headers, response, model_format, question)
            if not is_free:
                self.last_problem = problem
        connection.finish()

    def _question_in(self, request: PortRequest, model_format: ModelFormat) -> ModelQuestion:
        """Return what a request asks. Raises `InvalidInput` if it is malformed, or not allowed."""
        run = self._run
        agent = run.agent
        assert agent.program
        try:
            body = json.loads(encodable(json.dumps(json.loads(request.body), ensure_ascii=False)))
            is_subagents = any(name in request.headers for name in agent.program.subagent_headers)
            lacks_tools = agent.program.turns_have_tools and not model_format.offers_tools(body)
            news = model_format.news_in(body)
            is_aside = any(
                text.startswith(agent.program.aside_prefixes) for text in news.user_texts
            )
            is_compaction = request.path.endswith("/compact")
            is_turn = not (is_subagents or lacks_tools or is_aside or is_compaction)
            if agent.model and not agent.program.is_told_its_model:
                body["model"] = agent.model
            if not request.path.endswith("/count_tokens"):
                body = model_format.for_sending(body | agent.extra_fields)
            question = ModelQuestion(body, str(body["model"]), news, is_turn)
            request_guard.check(body, "*" in agent.policy.allow)
        except InvalidInput:
            raise
        except MALFORMED:
            raise InvalidInput(f"the body is not a request for {request.path}") from None
        tenant = run.backend.ledger.tenant()
        if agent.budgets.max_cost or run.setup.shared_budget or tenant.max_spending is not None:
            prices.check_priced(question.model, body, agent.prices, "the cap on cost")
        return question

    @contextlib.contextmanager
    def _sent(
        self, request: PortRequest, model_format: ModelFormat, body: Json
    ) -> Iterator[httpx2.Response]:
        """Yield the API's response to a request. Raises `Ending` if the key is missing or wrong."""
        maker = model_format.maker
        with contextlib.ExitStack() as stack:
            sending = relaying.relayed(self._model, maker, request.path, request.headers, body)
            try:
                response = stack.enter_context(sending)
            except Failure as failure:
                raise Ending("failed", str(failure), INFRASTRUCTURE) from None
            if response.status_code == httpx2.codes.UNAUTHORIZED:
                why = f"The model API refused the key (HTTP 401). Check {maker.upper()}_API_KEY."
                raise Ending("failed", why, INFRASTRUCTURE)
            yield response

    def _pass_whole(
        self,
        connection: PortConnection,
        headers: list[tuple[str, str]],
        response: httpx2.Response,
        model_format: ModelFormat,
        question: ModelQuestion,
    ) -> None:
        """Journal a reply that is not streamed, and pass it to the program."""
        body = response.read()
        try:
            reply = model_format.reply_of(json.loads(body))
        except MALFORMED:
            raise relaying.Unreachable("its reply is of another format") from None
        with self._recorder.recording(question, reply):
            connection.begin(response.status_code, [*headers, ("content-length", str(len(body)))])
            connection.write(body)

    def _pass_stream(
        self,
        connection: PortConnection,
        headers: list[tuple[str, str]],
        response: httpx2.Response,
        model_format: ModelFormat,
        question: ModelQuestion,
    ) -> RequestProblem | None:
        """Pass a reply to the program as it comes, and return its problem if it broke off.

        Its last event waits until the reply is journaled.
        """
        seen: list[Json] = []
        shown = 0
        last = b""
        try:
            connection.begin(response.status_code, headers)
            for raw, event in _server_sent_events(response):
                self._traffic_at = time.monotonic()
                seen += [] if event is None else [event]
                if event is not None and model_format.is_last(event):
                    last = raw
                    break
                connection.write(raw)
                if question.is_turn and (words := model_format.words_in(event or {})):
                    self._run.announce(events.Text(type="text", offset=shown, text=words))
                    shown += len(words)
        finally:
            reply = model_format.reply_of_stream(seen)
            with self._recorder.recording(
                question, reply if last else reply._replace(stop_reason="")
            ):
                connection.write(last)
        if last and reply.stop_reason:
            return None
        errors = (each.get("error") or each.get("response", {}).get("error") for each in seen)
        return _problem("its reply broke off", response.status_code, str([*filter(None, errors)]))


def _problem(words: str, status: int, error: str) -> RequestProblem:
    """Return the problem of a request that the API has answered with a status and an error."""
    return RequestProblem(words, is_outage=not api_errors.is_conversations_fault(status, error))


def _server_sent_events(response: httpx2.Response) -> Iterator[tuple[bytes, Json | None]]:
    """Yield each event's bytes with its data: None if it has none, and {} if that is no object."""
    unfinished = b""
    for chunk in response.iter_bytes():
        *whole, unfinished = (unfinished + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
        for raw in whole:
            data = [line[5:].strip() for line in raw.split(b"\n") if line.startswith(b"data:")]
            text = b"\n".join(data)
            event = json.loads(text) if text.startswith(b"{") else {}
            yield raw + b"\n\n", event if data else None
