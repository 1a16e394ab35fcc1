"""One HTTP request that a program in the sandbox has made to its model port, and the response."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import h11

from fumehood.orchestrator.service.backend.open_attachment import OpenAttachment
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import attachments
from fumehood.sandbox.contract.pieces import in_pieces
from fumehood.tools.result import InvalidInput

_MAX_BODY_BYTES = 64 * MIB


class PortRequest(NamedTuple):
    """A request, as the program has sent it."""

    method: str
    # This is without any query.
    path: str
    # The names are in lower case.
    headers: dict[str, str]
    body: bytes


class PortConnection:
    """Speaks HTTP over an attachment. Its methods raise `Failure` once the program has hung up."""

    def __init__(self, attachment: OpenAttachment, first_message: bytes) -> None:
        self._attachment = attachment
        self._http = h11.Connection(h11.SERVER)
        self._http.receive_data(first_message[1:])
        self.has_begun = False
        self._is_head_request = False

    @property
    def lease_token(self) -> str:
        """Return the token of the worker's lease under which the program runs."""
        return self._attachment.lease_token

    @property
    def is_broken(self) -> bool:
        """Return whether the program, or its container, is known to have gone."""
        return self._attachment.is_broken

    def read_request(self) -> PortRequest:
        """Return the whole request. Raises `InvalidInput` if it is malformed or too large."""
        head = None
        body = bytearray()
        while not isinstance(event := self._next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Request):
                head = event
            elif isinstance(event, h11.Data) and len(body) < _MAX_BODY_BYTES:
                body += event.data
            else:
                raise InvalidInput("the request is cut off, or over the limit of 64 MiB")
        assert head
        self._is_head_request = head.method == b"HEAD"
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        path = head.target.decode("latin-1").partition("?")[0]
        return PortRequest(head.method.decode(), path, headers, bytes(body))

    def _next_event(self) -> object:
        """Return the next part of the request, and receive as much as that takes."""
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if self._http.they_are_waiting_for_100_continue:
                    self._send(h11.InformationalResponse(status_code=100, headers=[]))
                self._http.receive_data((self._attachment.receive() or b"")[1:])
        except h11.RemoteProtocolError as error:
            raise InvalidInput(f"the request is not HTTP: {error}") from None
        return event

    def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        """Send the response's status and headers. The connection serves no further request."""
        self.has_begun = True
        self._send(h11.Response(status_code=status, headers=[*headers, ("connection", "close")]))

    def write(self, data: bytes) -> None:
        """Send some of the response's body."""
        for piece in in_pieces(data):
            self._send(h11.Data(piece))

    def finish(self) -> None:
        """End the response, and wait until the worker has passed all of it on."""
        self._send(h11.EndOfMessage())
        self._attachment.end()
        while self._attachment.receive() is not None:
            pass

    def refuse(self, status: int, message: str) -> None:
        """Send an error of our own, in a shape that the clients of every API can read."""
        kind = "invalid_request_error" if status < 500 else "api_error"
        error = {"type": "error", "error": {"type": kind, "message": f"fumehood: {message}"}}
        self.begin(status, [("content-type", "application/json")])
        if not self._is_head_request:
            self.write(json.dumps(error).encode())
        self.finish()

    def _send(self, event: h11.Event) -> None:
        """Send one part of the response."""
        if data := self._http.send(event):
            self._attachment.send(attachments.INPUT + data)
