"""What a checkpoint keeps besides the files and the shell: services, and the image's environment.

The worker stores it as the data of a SESSION record, and does not look inside.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fumehood.sandbox.guest.messages import ServiceDefinition


class SessionRecord:
    """The guest's copy of the record. Any new sandbox has the empty one."""

    def __init__(self) -> None:
        """Start with the empty record."""
        self.load(b"")

    def load(self, data: bytes) -> None:
        """Replace the content with that of a SESSION record's data."""
        fields = json.loads(data or b"{}")
        # The image's start-up files and the set-up export these variables. The files also define
        # these shell functions.
        self.variables: dict[str, str] = fields.get("variables", {})
        self.functions: str = fields.get("functions", "")
        # A set-up has changed these variables of the policy, which had these values then.
        self.overridden: dict[str, str] = fields.get("overridden", {})
        # The `service` tool has started these services, or with None stopped them.
        self.services: dict[str, ServiceDefinition | None] = fields.get("services", {})

    def dump(self) -> bytes:
        """Return the data of a SESSION record, which is empty if there is nothing to keep."""
        fields = {name: value for name, value in vars(self).items() if value}
        return json.dumps(fields).encode() if fields else b""
