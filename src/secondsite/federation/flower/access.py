"""Who may use which part of the SuperLink.

It serves its nodes and its controls on one port, and its controls ask for no credentials. Without
this gate, whoever can reach that port could register a key, or send code to every hospital.
"""

from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from secondsite.federation.flower.keys import LOOPBACK


class ControlAccess:
    """The controls answer this machine alone, and only until the run is submitted. Nodes wait
    until then, so that none comes before its key is registered."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self.submitted = app, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (Response(status_code=refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> HTTPStatus | None:
        path, local = scope["path"], (scope.get("client") or [None])[0] == LOOPBACK
        if path.startswith("/v1/fleet/"):
            return None if self.submitted else HTTPStatus.SERVICE_UNAVAILABLE
        if not local or (self.submitted and path.startswith("/v1/control/")):
            return HTTPStatus.FORBIDDEN
        self.submitted |= path == "/v1/control/start-run"
        return None
