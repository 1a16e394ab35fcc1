"""What each refusal of the model API means for a run."""

import re
from typing import Any

import anthropic

from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

# This many tries take about two minutes of backoff.
TRIES = 9
_MAX_RETRY_AFTER_SECONDS = 300
# These are kinds of error in lower case: first Anthropic's, and then Bedrock's.
_BUSY = (
    "overloaded_error",
    "rate_limit_error",
    "throttlingexception",
    "serviceunavailableexception",
)
_TRANSIENT = (
    *_BUSY,
    *("api_error", "timeout_error"),
    *("internalserverexception", "modelstreamerrorexception", "modeltimeoutexception"),
    "modelnotreadyexception",
)


class Unsendable(Exception):
    """The API will not take something in the conversation, such as an image."""


class TooLong(Unsendable):
    """The conversation does not fit the model's context window."""

    def __init__(self, window: int | None) -> None:
        """Keep the size of the model's `window` in tokens, or None if the API did not name it."""
        self.window = window


class ThinkingDisplayRefused(Failure):
    """A gateway does not know the setting that shows the model's thinking."""


class Retryable(Exception):
    """A request to the model has failed in a way that another try may mend."""

    def __init__(
        self, why: str, tries: int = TRIES, pause: float = 0, shared: bool = False
    ) -> None:
        """Say `why` it failed, how many `tries` to make in all, and the least `pause` in seconds.

        If the cause is `shared`, all runs should back off.
        """
        self.why = why
        self.tries = tries
        self.pause = pause
        self.shared = shared


def classify(error: anthropic.APIStatusError, model: str) -> Exception:
    """Return the exception to raise for an error that the API gave to a request for `model`.

    That is `Retryable` if another try may help, `Unsendable` if the conversation is at fault, and
    otherwise a `Failure` with advice. An error in the midst of a stream has the status 200.
    """
    detail = _error_detail(error)
    status = error.status_code
    message = one_line(str(detail.get("message", error.message)), 400)
    kind = str(detail.get("type", f"HTTP {status}"))
    is_spent = "spend_limit_reached" in f"{detail.get('error_code')} {detail.get('details')}"
    if _may_retry(error, kind, is_spent):
        is_busy = status in (429, 529) or kind.lower() in _BUSY
        return Retryable(one_line(kind, 80), pause=_retry_after(error), shared=is_busy)
    if fault := conversation_error(status, message):
        return fault
    request = f", request {one_line(error.request_id, 80)}" if error.request_id else ""
    text = f"The model API refused the request (HTTP {status}{request}): {message.rstrip('.')}."
    if status == 401:
        text += " Check ANTHROPIC_API_KEY, or the credentials that you use in its place."
    elif status == 404:
        text += f" Check --model ({model}) and the API's address ({error.request.url.host})."
        if not str(detail.get("type")).startswith("not_found") or "model" not in message.lower():
            text += (
                " ANTHROPIC_BASE_URL must not end in /v1. If that server lacks the Messages API, "
                "upgrade it, or put a gateway such as LiteLLM before it."
            )
    elif is_spent:
        text += " Resume the run once the limit is raised."
    if status == 400 and re.search(r"thinking|adaptive", message):
        return ThinkingDisplayRefused(text)
    return Failure(text)


def _error_detail(error: anthropic.APIStatusError) -> Json:
    """Return the object in an error's body that has its type and message, or else {}."""
    body: Any = error.body
    detail = body.get("error", body) if isinstance(body, dict) else None
    return detail if isinstance(detail, dict) else {}


def _may_retry(error: anthropic.APIStatusError, error_type: str, is_spent: bool) -> bool:
    """Return whether another try may help, by the API's advice, the status or the error's type.

    `is_spent` says that the account has reached its spending limit, which no wait mends.
    """
    status = error.status_code
    if status == 200:  # The stream had begun, so its headers say nothing of the error.
        return error_type.lower() in _TRANSIENT and not is_spent
    advice = error.response.headers.get("x-should-retry")
    if advice in ("true", "false"):
        return advice == "true"
    return (status in (408, 409, 429) or status >= 500) and not is_spent


def _retry_after(error: anthropic.APIStatusError) -> float:
    """Return the seconds that the API asks us to wait, up to a limit, or 0 if it names none."""
    seconds = error.response.headers.get("retry-after", "")
    if not re.fullmatch(r"\d+(\.\d+)?", seconds):
        return 0
    return min(float(seconds), _MAX_RETRY_AFTER_SECONDS)


def conversation_error(status: int, message: str) -> Unsendable | None:
    """Return the exception for an API error that the conversation caused, or else None.

    The causes are its length, an image, and thinking that is changed or from another conversation.
    """
    if status not in (200, 400, 413, 422):
        return None
    if re.search(r"too long|context (window|limit|size|length)", message):
        window = re.search(r"(?:> |context size \(|context length is )(\d+)", message)
        return TooLong(int(window[1]) if window else None)
    is_foreign = "thinking" in message and re.search(r"conversation|signature|modified", message)
    if status == 413 or is_foreign or re.search(r"\bimage\b", message):
        return Unsendable(message)
    return None


def is_conversations_fault(status: int, error: str) -> bool:
    """Return whether the conversation has caused an error, given as the text of its whole JSON."""
    is_transient = status == 200 and any(kind in error.lower() for kind in _TRANSIENT)
    return not is_transient and bool(conversation_error(status, error))
