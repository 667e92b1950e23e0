"""`SpeedRunClient`, the typed client of the OpenEnv server, and the models of its actions and observations."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import asdict
from openenv.core import EnvClient
from openenv.core.client_types import StepResult
from openenv.core.env_server import State
from pydantic import BaseModel

from actors.server.schema import SpeedRunAction, SpeedRunObservation
from speedrun.actions.action import Action
from speedrun.actions.message import Message, TalkChoice
from speedrun.errors import SpeedRunError

__all__ = ["SpeedRunAction", "SpeedRunClient", "SpeedRunObservation"]


class SpeedRunClient(EnvClient[SpeedRunAction | Action | TalkChoice, SpeedRunObservation, State]):  # type: ignore[misc]
    """A client that plays seat 0 of its own episodes on a `speedrun serve` server, over one WebSocket.

    Use it with `async with`, or use `with client.sync()` for the same methods in blocking form::

        with SpeedRunClient("http://127.0.0.1:8000").sync() as env:
            result = env.reset(seed=1, pool="hard")
            while not result.done:
                result = env.step(generate_reply(result.observation.messages()))

    `reset(**options)` starts an episode, and abandons any episode in progress. All of its options are optional:

    - `seed`: The seed, as for `speedrun run`. By default, each episode has a new secret seed.
    - `pool`: The opponent pool. The default is the server's `--pool`.
    - `episode`: The index of the episode of that seed. The default is 0.
    - `episode_id`: A label of at most 255 characters, which `state()` returns. By default, it is random.

    `step(action)` plays one step. `action` is a language model's text reply, a `speedrun.Action`, a `SpeedRunAction`
    or a dictionary of its fields. Numbers may be NumPy or PyTorch scalars. In a talk round, it is a text reply,
    a `speedrun.Message`, a list of messages, or None for silence.

    Both methods return OpenEnv's `StepResult`, with `observation` (a `SpeedRunObservation`), `reward` and `done`. They
    raise `SpeedRunError` for a value that cannot be encoded as JSON, and `RuntimeError` for an error that the server
    reports. `state()` returns the `episode_id` and the `step_count`.

    A client can be copied or pickled only while it is not connected.
    """

    def __init__(
        self,
        base_url: str | None = None,
        connect_timeout_s: float = 10.0,
        message_timeout_s: float = 600.0,
        max_message_size_mb: float = 100.0,
        websocket_ping_interval_s: float | None = 20.0,
        websocket_ping_timeout_s: float | None = None,
        **options: Any,
    ) -> None:
        """Create a client without connecting it.

        The defaults of `message_timeout_s` and `websocket_ping_timeout_s` differ from OpenEnv's, which expire while a
        model blocks the client's event loop.

        Args:
            base_url: The server's `http`, `https`, `ws` or `wss` URL. It may be None if `options` has a `provider`.
            connect_timeout_s: The timeout for opening the connection, in seconds.
            message_timeout_s: The timeout for each response, in seconds.
            max_message_size_mb: The maximum size of a response, in MiB.
            websocket_ping_interval_s: The interval between keepalive pings in seconds, or None to send none.
            websocket_ping_timeout_s: The timeout for the response to a ping in seconds, or None for no timeout.
            **options: Other keyword arguments of OpenEnv's `EnvClient`, such as `headers` or `provider`.
        """
        super().__init__(
            base_url,
            connect_timeout_s,
            message_timeout_s,
            max_message_size_mb,
            websocket_ping_interval_s,
            websocket_ping_timeout_s,
            **options,
        )

    def __getstate__(self) -> dict[str, object]:
        if self._ws is not None:
            raise SpeedRunError(
                "a connected client cannot be copied or pickled, because its episode belongs to its connection; "
                "copy it before it connects, or after close()"
            )
        return vars(self) | {"_sync_client": None, "_execution_mode": None, "_pending_close_tasks": set()}

    async def _reset_async(self, **options: object) -> StepResult[SpeedRunObservation]:
        """Convert the options. This is overridden instead of `reset`, which OpenEnv's blocking wrapper bypasses."""
        return await super()._reset_async(**_convert_to_builtins(options))

    def _step_payload(self, action: SpeedRunAction | Action | TalkChoice) -> dict[str, object]:
        if isinstance(action, str):
            return {"text": action}
        if isinstance(action, Action):
            return _convert_to_builtins(asdict(action))
        if action is None or isinstance(action, Message | list):
            messages = [action] if isinstance(action, Message) else action or []
            return _convert_to_builtins({"messages": messages})
        if isinstance(action, BaseModel):
            return _convert_to_builtins({name: value for name, value in action if value is not None})
        if isinstance(action, Mapping):
            return _convert_to_builtins(action)
        raise SpeedRunError(
            f"action must be a string, an Action, a SpeedRunAction or a dict, not {type(action).__name__}. "
            "A talk round also takes a Message, a list of messages or None."
        )

    def _parse_result(self, payload: dict[str, Any]) -> StepResult[SpeedRunObservation]:
        reward = payload["reward"]
        is_done = payload["done"]
        observation = SpeedRunObservation(**payload["observation"], reward=reward, done=is_done)
        return StepResult(observation, reward, is_done)

    def _parse_state(self, payload: dict[str, Any]) -> State:
        return State(**payload)


def _convert_to_builtins(fields: Mapping[str, object]) -> dict[str, object]:
    """Replace NumPy and PyTorch scalars, which `json` cannot encode, with built-in values."""
    converted = {}
    for name, value in fields.items():
        try:
            converted[name] = msgspec.to_builtins(value, enc_hook=lambda scalar: scalar.tolist())
        except AttributeError, TypeError:
            raise SpeedRunError(f"{name!r} must be a number or a string, not {type(value).__name__}") from None
    return converted
