"""Rejects malformed messages before OpenEnv reads them.

OpenEnv assumes that a frame is a JSON object, and copies invalid input into error responses that it then cannot encode.
Both cases end the session with a Python error message, or produce HTTP status 500.
"""

import json
import math
from collections.abc import Mapping

from openenv.core.env_server.mcp_types import JsonRpcErrorCode, JsonRpcResponse
from openenv.core.env_server.types import WSErrorCode, WSErrorResponse
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speedrun.infra.validation import has_lone_surrogate

_MAX_DEPTH = 32
_MAX_VALUE_COUNT = 10_000
_KEYS_BY_MESSAGE_TYPE = {
    "reset": ("type", "data"),
    "step": ("type", "data"),
    "state": ("type",),
    "close": ("type",),
    "mcp": ("type", "data"),
}
_JSON_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


class InvalidMessageError(Exception):
    """A client's message is malformed.

    Attributes:
        code: The OpenEnv error code of the response.
    """

    def __init__(self, message: str, code: WSErrorCode = WSErrorCode.VALIDATION_ERROR) -> None:
        super().__init__(message)
        self.code = code

    def to_json_rpc(self) -> JsonRpcResponse:
        """Return this error in the format of the `/mcp` route."""
        is_syntax_error = self.code == WSErrorCode.INVALID_JSON
        code = JsonRpcErrorCode.PARSE_ERROR if is_syntax_error else JsonRpcErrorCode.INVALID_REQUEST
        return JsonRpcResponse.error_response(code, str(self))


class MessageValidationMiddleware:
    """ASGI middleware that responds to malformed WebSocket frames and POST bodies without forwarding them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one ASGI connection."""
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "websocket":
            await self._app(scope, lambda: _receive_valid_frame(path, receive, send), send)
        # The routes of OpenEnv's web page belong to Gradio, and not all of them accept JSON.
        elif scope.get("method") == "POST" and not path.startswith("/web/gradio_api/"):
            await self._handle_post(path, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _handle_post(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await Request(scope, receive).body()
            if body:
                _validate_body(path, body)
        except ClientDisconnect:
            return
        except InvalidMessageError as error:
            content = error.to_json_rpc().model_dump() if path == "/mcp" else {"detail": str(error)}
            await JSONResponse(content, status_code=422)(scope, receive, send)
            return
        buffered_messages: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_buffered_body() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        await self._app(scope, receive_buffered_body, send)


async def _receive_valid_frame(path: str, receive: Receive, send: Send) -> Message:
    """Return the next valid frame or other ASGI event, after sending an error response for each invalid frame."""
    while (message := await receive())["type"] == "websocket.receive":
        try:
            _validate_frame(path, message.get("text"))
            break
        except InvalidMessageError as error:
            if path == "/mcp":
                response = error.to_json_rpc()
            else:
                response = WSErrorResponse(data={"message": str(error), "code": error.code})
        try:
            await send({"type": "websocket.send", "text": response.model_dump_json()})
        except OSError, RuntimeError:  # The connection is closed, so the next event is the disconnect.
            continue
    return message


def _validate_frame(path: str, text: str | None) -> None:
    if text is None:
        raise InvalidMessageError("a message must be JSON in a text frame, not a binary frame")
    if path == "/mcp":
        _validate_values(_parse_object(text))
    elif path == "/ws":
        message = _parse_object(text)
        # The game scores an action's unknown values as an invalid action, and no response contains them.
        _validate_values(message, is_any_scalar_allowed=message.get("type") == "step")
        _validate_envelope(message)


def _validate_body(path: str, body: bytes) -> None:
    try:
        message = _parse_object(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidMessageError(
            f"the body must be UTF-8, but byte {error.start} is not", WSErrorCode.INVALID_JSON
        ) from None
    _validate_values(message)
    if path.endswith("/step") and "action" in message:
        _validate_action("action", message["action"])


def _parse_object(text: str) -> dict[str, object]:
    try:
        message = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidMessageError(f"Invalid JSON: {error}", WSErrorCode.INVALID_JSON) from None
    except ValueError:
        raise InvalidMessageError("an integer in the message has too many digits") from None
    except RecursionError:
        raise InvalidMessageError(f"a message may be nested at most {_MAX_DEPTH} levels deep") from None
    return _validate_object("a message", message)


def _validate_object(name: str, value: object) -> dict[str, object]:
    """Return `value` if it is a JSON object. `name` describes it in the error message."""
    if not isinstance(value, dict):
        raise InvalidMessageError(f"{name} must be a JSON object, not {_JSON_TYPE_NAMES.get(type(value), 'a number')}")
    return value


def _validate_envelope(message: Mapping[str, object]) -> None:
    """Check the `type` and the top-level keys of a message to `/ws`."""
    message_type = message.get("type")
    if not isinstance(message_type, str) or message_type not in _KEYS_BY_MESSAGE_TYPE:
        actual = f"not {message_type!r:.40}" if "type" in message else "but it is missing"
        raise InvalidMessageError(
            f"a message's 'type' must be one of {', '.join(_KEYS_BY_MESSAGE_TYPE)}, {actual}", WSErrorCode.UNKNOWN_TYPE
        )
    expected_keys = _KEYS_BY_MESSAGE_TYPE[message_type]
    for key in message:
        if key not in expected_keys:
            raise InvalidMessageError(
                f"unknown key {key!r:.40} in a {message_type} message; the valid keys are {list(expected_keys)}"
            )
    if message_type in ("step", "mcp") and "data" not in message:
        raise InvalidMessageError(f"a {message_type} message needs an object in 'data'")
    if message_type == "step":
        _validate_action("data", message["data"])
    elif "data" in message:
        _validate_object("'data'", message["data"])


def _validate_action(key: str, action: object) -> None:
    if "type" in _validate_object(repr(key), action):  # OpenEnv hashes this value to recognize MCP actions.
        raise InvalidMessageError(f"an action must not have the key 'type'; remove it from {key!r}")


def _validate_values(message: Mapping[str, object], *, is_any_scalar_allowed: bool = False) -> None:
    """Reject values that could not be encoded in a response: deep nesting, lone surrogates, NaN and infinities."""
    # This is a breadth-first traversal. Each item is a value, with its nearest enclosing key and its depth.
    pending: list[tuple[str, object, int]] = [("", message, 0)]
    for key, value, depth in pending:
        if isinstance(value, dict | list):
            if depth == _MAX_DEPTH:
                raise InvalidMessageError(f"a message may be nested at most {_MAX_DEPTH} levels deep")
            if len(pending) + len(value) > _MAX_VALUE_COUNT:
                raise InvalidMessageError(f"a message may contain at most {_MAX_VALUE_COUNT:,} values")
            items = value.items() if isinstance(value, dict) else [(key, item) for item in value]
            pending += [(item_key, item, depth + 1) for item_key, item in items]
        if not key.isascii() and has_lone_surrogate(key):
            raise InvalidMessageError(f"the key {key!r:.40} must be valid Unicode, but has a lone surrogate")
        if is_any_scalar_allowed:
            continue
        if isinstance(value, str) and has_lone_surrogate(value):
            raise InvalidMessageError(f"{key!r:.40} must be valid Unicode, but has a lone surrogate")
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidMessageError(f"{key!r:.40} must be a finite number, not {json.dumps(value)}")
