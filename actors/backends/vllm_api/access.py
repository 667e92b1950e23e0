"""Requires the API key on every route of a vLLM server.

vLLM itself checks the key only under a few prefixes, such as `/v1`. Routes outside them also generate text
(`/invocations`) and load adapters (`/adapters`).
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from actors.backends.vllm_api.client import API_KEY_VARIABLE

type _Send = Callable[[dict[str, Any]], Awaitable[None]]


class APIKeyMiddleware:
    """An ASGI middleware that rejects each request without the bearer token in `VLLM_API_KEY`."""

    def __init__(self, app: Callable[[dict[str, Any], object, _Send], Awaitable[None]]) -> None:
        """Wrap the ASGI application `app`."""
        self._app = app
        self._expected_header = f"Bearer {os.environ[API_KEY_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: object, send: _Send) -> None:
        """Pass an authorized request to the application, and reject any other."""
        header = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(header, self._expected_header):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
