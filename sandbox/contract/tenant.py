"""What an operator sets for a tenant: a ceiling, images, quotas and a webhook."""

import fnmatch
import re
import shlex
from typing import Annotated, Any
from urllib.parse import urlsplit

from fumehood.sandbox.config.models import Option
from fumehood.sandbox.config.values import MIB, Parser, number, quoted, size, text, words
from fumehood.sandbox.contract.policy import LIMITS, Ceiling, Policy
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.tools.result import Failure, InvalidInput

# This is the format version of a tenant's record.
VERSION = 1
# An image's id, or the name of one that fumehood has built, may stand for another tenant's files.
_OTHERS_IMAGE = re.compile(r"(sha256:)?[0-9a-f]+|(.*/)?fumehood-(system|with).*")


def _or_none(parse: Parser) -> Parser:
    """Return a parser that takes the word "none" for no limit, and otherwise calls `parse`."""
    return lambda value, name: None if str(value).strip().lower() == "none" else parse(value, name)


def _parse_webhook(value: Any, name: str) -> str:
    """Return an HTTP or HTTPS address. Raises `InvalidInput` for anything else."""
    url = text(value, name).strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise InvalidInput(f"{name} must be like https://example.com/hook, not {quoted(value)}")
    return url


class TenantSettings(Ceiling):
    """A tenant's options. Those of a policy are the most that one of its sandboxes may ask."""

    images: Annotated[
        tuple[str, ...],
        Option(words, "PATTERN", "An image that may be named, such as python:*.", "only ours"),
    ] = ()
    max_sandboxes: Annotated[
        int,
        Option(number(0, 10**7, whole=True), "N", "Sandboxes and runs that may exist at once."),
    ] = 10_000
    max_memory: Annotated[
        int | None,
        Option(_or_none(size(32 * MIB)), "SIZE", "The --memory of all live sandboxes.", "none"),
    ] = None
    max_storage: Annotated[
        int | None, Option(_or_none(size()), "SIZE", "Of all checkpoints together.", "none")
    ] = None
    max_spending: Annotated[
        float | None,
        Option(_or_none(number(0, 10**9)), "DOLLARS", "On the model, in a month of UTC.", "none"),
    ] = None
    max_rate: Annotated[
        float, Option(number(0.1, 10**6), "N", "Requests a second to each server, on average.")
    ] = 200.0
    webhook: Annotated[
        str | None,
        Option(_or_none(_parse_webhook), "URL", "Hears when a run ends or needs approval.", "none"),
    ] = None


class Tenant(TenantSettings):
    """A tenant, as it is stored. One that has no record has the default settings."""

    name: str = DEFAULT_TENANT
    # Webhooks are signed with this.
    webhook_secret: str = ""

    @property
    def has_ceiling(self) -> bool:
        """Return whether a ceiling applies. The default tenant is the operator's, and has none."""
        return self.name != DEFAULT_TENANT

    def limited(self, asked: Policy) -> Policy:
        """Return a policy, with lower limits where the defaults are above the tenant's ceiling.

        Raises a `denied` failure if it asks for more than that ceiling.
        """
        if not self.has_ceiling:
            return asked
        granted = self.grant(asked)
        changed = (name for name in (*LIMITS, "runtime") if name not in asked.given())
        differing = [name for name in changed if getattr(granted, name) != getattr(asked, name)]
        return asked.replace(**{name: getattr(granted, name) for name in differing})

    def check_image(self, image: str) -> None:
        """Raise a `denied` failure unless the tenant's own settings let it name an image."""
        if not self.has_ceiling or image in self.images:
            return
        is_matched = any(fnmatch.fnmatchcase(image, pattern) for pattern in self.images)
        if not is_matched or _OTHERS_IMAGE.fullmatch(image):
            raise self.refusal(f"the image {image}", f"--images {image}")

    def refusal(self, wish: str, flag: str) -> Failure:
        """Return the failure that refuses a `wish`, which the operator's `flag` would allow."""
        # A list takes the place of the earlier one, so the flag must name what is allowed already.
        lists = {"--allow": self.allow, "--images": self.images, "--with": self.packages}
        option = flag.partition(" ")[0]
        flag += "".join(f" {option} {shlex.quote(item)}" for item in lists.get(option, ()))
        return Failure(
            f"The tenant {self.name} is not allowed {wish}. An operator can allow it with "
            f"`fumehood tenant set {self.name} {flag}`.",
            "denied",
        )
