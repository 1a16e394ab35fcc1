"""What each refusal of the model API means for a run."""

import re
from typing import Any

import anthropic

from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

TRIES = 9  # about two minutes of backoff
_BUSY = ("overloaded_error", "rate_limit_error")
_PASSING = (*_BUSY, "api_error", "timeout_error")


class Unsendable(Exception):
    """The API will not take something in the conversation, such as an image."""


class TooLong(Unsendable):
    """`window` is the model's, if the API named it."""

    def __init__(self, window: int | None) -> None:
        self.window = window


class NoDisplay(Failure):
    """A gateway does not know the setting that shows the model's thinking."""


class Again(Exception):
    """Another try may help. If it is `shared`, all runs should back off."""

    def __init__(
        self, why: str, tries: int = TRIES, pause: float = 0, shared: bool = False
    ) -> None:
        self.why, self.tries, self.pause, self.shared = why, tries, pause, shared


def judged(error: anthropic.APIStatusError, model: str) -> Exception:
    body: Any = error.body
    detail = body.get("error", body) if isinstance(body, dict) else None
    detail = detail if isinstance(detail, dict) else {}
    status, message = error.status_code, one_line(str(detail.get("message", error.message)), 400)
    headers, kind = error.response.headers, str(detail.get("type", f"HTTP {error.status_code}"))
    is_passing = status in (408, 409, 429) or status >= 500 or (status == 200 and kind in _PASSING)
    is_spent = "spend_limit_reached" in f"{detail.get('error_code')} {detail.get('details')}"
    advice = headers.get("x-should-retry") if status != 200 else None
    if advice == "true" or (is_passing and advice != "false" and not is_spent):
        after = headers.get("retry-after", "")
        pause = min(float(after), 300) if re.fullmatch(r"\d+(\.\d+)?", after) else 0
        return Again(one_line(kind, 80), pause=pause, shared=status in (429, 529) or kind in _BUSY)
    if status in (200, 400, 413, 422) and (fault := _of_the_conversation(status, message)):
        return fault
    asked = f", request {one_line(error.request_id, 80)}" if error.request_id else ""
    hint = {
        401: " Check ANTHROPIC_API_KEY, or the credentials that you use in its place.",
        404: f" Check --model ({model}) and the API's address ({error.request.url.host}).",
    }.get(status, " Resume the run once the limit is raised." * is_spent)
    wrong = NoDisplay if status == 400 and re.search(r"thinking|adaptive", message) else Failure
    return wrong(
        f"The model API refused the request (HTTP {status}{asked}): {message.rstrip('.')}.{hint}"
    )


def _of_the_conversation(status: int, message: str) -> Unsendable | None:
    if re.search(r"too long|context (window|limit|size|length)", message):
        window = re.search(r"(?:> |context size \(|context length is )(\d+)", message)
        return TooLong(window and int(window[1]))
    is_foreign = "thinking" in message and re.search(r"conversation|signature|modified", message)
    if status == 413 or is_foreign or re.search(r"\bimage\b", message):
        return Unsendable(message)
    return None
