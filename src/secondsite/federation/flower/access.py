"""Restrict who may use each part of the SuperLink.

The SuperLink serves its nodes and its control API on one port, and the control API asks for no
credentials. Without this check, anyone who can reach the port could register a key, or send code to
every hospital.
"""

from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from secondsite.federation.flower.keys import LOOPBACK


class ControlAccess:
    """Middleware that opens the control API to this machine alone, until the run is submitted.

    Nodes are turned away until then, so that none connects before its key is registered.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.submitted = app, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (Response(status_code=refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPStatus | None:
        """Return the status with which to refuse a request, or None to let it through."""
        path, local = scope["path"], (scope.get("client") or [None])[0] == LOOPBACK
        if path.startswith("/v1/fleet/"):
            return None if self.submitted else HTTPStatus.SERVICE_UNAVAILABLE
        if not local or (self.submitted and path.startswith("/v1/control/")):
            return HTTPStatus.FORBIDDEN
        self.submitted |= path == "/v1/control/start-run"
        return None
