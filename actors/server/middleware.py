"""Adds the origin check and the idle timeout that OpenEnv's WebSocket routes lack."""

import asyncio
import time
from contextvars import ContextVar
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_CLOSE_CODE_GOING_AWAY = 1001
# This is true while an HTTP request is handled. OpenEnv creates and closes a session within each such request.
IS_HTTP_REQUEST = ContextVar("is_http_request", default=False)


class WebSocketGuardMiddleware:
    """ASGI middleware that rejects cross-origin WebSockets, and closes those that are idle for `idle_seconds`.

    It also sets `IS_HTTP_REQUEST`.
    """

    def __init__(self, app: ASGIApp, idle_seconds: float) -> None:
        self._app = app
        self._idle_seconds = idle_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection."""
        if scope["type"] != "websocket":
            with IS_HTTP_REQUEST.set(scope["type"] == "http"):
                await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        if "origin" in headers and urlsplit(headers["origin"]).netloc != headers.get("host"):
            await send({"type": "websocket.close"})
            return
        await self._run_with_idle_timeout(scope, receive, send)

    async def _run_with_idle_timeout(self, scope: Scope, receive: Receive, send: Send) -> None:
        last_message_at = time.monotonic()

        async def receive_and_reset_timeout() -> Message:
            nonlocal last_message_at
            message = await receive()
            last_message_at = time.monotonic()
            return message

        async def close_when_idle() -> None:
            while (remaining_seconds := last_message_at + self._idle_seconds - time.monotonic()) > 0:
                await asyncio.sleep(remaining_seconds)
            await send({"type": "websocket.close", "code": _CLOSE_CODE_GOING_AWAY, "reason": "idle for too long"})

        timeout_task = asyncio.create_task(close_when_idle())
        try:
            await self._app(scope, receive_and_reset_timeout, send)
        finally:
            timeout_task.cancel()
