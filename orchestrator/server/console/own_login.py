"""Signs the user of `fumehood ui` in, with a token that lasts for as long as that command."""

import contextlib
import re
import secrets
import threading
import webbrowser
from typing import get_args

from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.routing import Route

from fumehood.orchestrator.api.accounts import NewToken, Scope
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.service import current_user
from fumehood.tools.result import Failure

# If the command is killed, its token ends after this long.
_LIFETIME = "7d"


class OwnLogin:
    """A token with every scope, and a link that hands it to a browser once."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        user = re.sub(r"^\W|[^\w.@+-]", "_", current_user(backend.is_local))[:100]
        request = NewToken.parse({"user": user, "scopes": get_args(Scope), "expires": _LIFETIME})
        secret, self._token = backend.tokens.add(request, backend.tenant)
        self.path_with_token = f"/#token={secret}"
        self._is_used = False
        self.route = Route(f"/console/login/{secrets.token_hex(16)}", self._hand_over)

    async def _hand_over(self, _request: Request) -> RedirectResponse:
        """Send the first visitor to the console with the token, and any later one without."""
        path = "/" if self._is_used else self.path_with_token
        self._is_used = True
        return RedirectResponse(path, headers={"cache-control": "no-store"})

    def open_browser(self, url: str) -> None:
        """Open the console of the server at `url`.

        Other users can read the browser's command line, so that gets the link and not the token.
        """
        threading.Thread(target=webbrowser.open, args=[url + self.route.path], daemon=True).start()

    def end(self) -> None:
        """Revoke the token. Never raises."""
        self._backend.set_retry_timeout(1)
        with contextlib.suppress(Failure):
            self._backend.tokens.revoke(self._token.id)
