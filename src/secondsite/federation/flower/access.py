"""Decide which requests reach the SuperLink, and when.

The SuperLink has its nodes' API and its control API on one port, and the control API asks for no
credentials. Without this check, anyone who can reach the port could register a key or start a run.
"""

import asyncio
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus

from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

HOLD_SECONDS = 2


class FleetAccess:
    """Middleware that serves the nodes' API alone, with long polling.

    A node's request for a message is held until there is one, for at most `HOLD_SECONDS`. A node
    thus gets its message at once, and seldom asks while it is idle. Nodes are known here by their
    public keys, which Flower authenticates afterwards.
    """

    def __init__(self, app: ASGIApp, public_keys: Iterable[bytes]) -> None:
        self.app, self.closed = app, False
        self._due = {b64encode(key).decode(): asyncio.Event() for key in public_keys}

    def release(self, public_key: bytes) -> None:
        """Let a node's request through, since a message is waiting for it."""
        self._due[b64encode(public_key).decode()].set()

    def close(self) -> None:
        """Turn the nodes away, which tells them that the run is over."""
        self.closed = True
        for due in self._due.values():
            due.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if not scope["path"].startswith("/v1/fleet/"):
            app = Response(status_code=HTTPStatus.FORBIDDEN)
        elif scope["path"] == "/v1/fleet/pull-messages":
            key = Headers(scope=scope).get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")
            if not self.closed and (due := self._due.get(key)):
                with suppress(TimeoutError):
                    await asyncio.wait_for(due.wait(), HOLD_SECONDS)
                due.clear()
            if self.closed:
                app = Response(status_code=HTTPStatus.UNAUTHORIZED)
        await app(scope, receive, send)
