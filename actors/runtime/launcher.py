"""Starts a local actor, either as a task in this process or in a subprocess."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from actors.agents.loader import ModelCache, build_hello, load_player
from actors.config import Condition, get_source
from actors.infra.async_bridge import run_in_thread
from actors.infra.child_process import run_child_process
from actors.infra.token_meter import TokenMeter, install_meter
from actors.runtime.dealer import DealerActorConfig, run_dealer
from actors.runtime.seat import SeatActor, warm_up_player
from actors.transport.connection import ClockConnection
from actors.transport.sockets import ClockEndpoint, Context

_WORKER_MODULE = "actors.runtime.worker"


class SeatActorConfig(Struct, frozen=True, tag="seat"):
    """The arguments of a seat actor.

    Attributes:
        token: The secret with which the actor authenticates to the clock.
        agent: The agent, in any form that `load_player` accepts.
        model_options: The options of a model agent; see `ModelOptions`.
        custom_opponents: The names of the pool's custom opponents, for a seat that the pool fills.
    """

    token: str
    agent: object
    model_options: dict[str, object]
    custom_opponents: Sequence[str] = ()


type ActorConfig = SeatActorConfig | DealerActorConfig


class WorkerConfig(Struct, frozen=True):
    """The request that an actor's subprocess reads from its standard input.

    Attributes:
        endpoint: The clock's socket.
        actor: The arguments of the actor to run.
    """

    endpoint: ClockEndpoint
    actor: ActorConfig


async def run_actor_in_task(
    context: Context,
    endpoint: ClockEndpoint,
    config: ActorConfig,
    model_cache: ModelCache | None = None,
    token_meter: TokenMeter | None = None,
) -> None:
    """Run an actor in the calling task until the clock at `endpoint` sends `Stop`.

    A seat takes its models from `model_cache`, and records the LLM tokens of its requests in `token_meter`.
    """
    if isinstance(config, DealerActorConfig):
        await run_dealer(context, endpoint, config)
        return
    agent = config.agent
    if type(agent) is dict:  # This is a condition that a subprocess has decoded.
        agent = Condition(**agent)
    with install_meter(token_meter or TokenMeter()):
        player = await run_in_thread(load_player, agent, config.model_options, config.custom_opponents, model_cache)
        await warm_up_player(player)
        with ClockConnection(context, endpoint, build_hello(player, agent, config.token)) as connection:
            await SeatActor(connection, player).run()


def can_run_in_subprocess(config: ActorConfig) -> bool:
    """Return whether `config` can be sent as JSON. An agent or a prompt given as a Python object is never pickled."""
    if isinstance(config, DealerActorConfig):
        return True
    options = config.model_options | (config.agent.options if isinstance(config.agent, Condition) else {})
    return isinstance(get_source(config.agent), str) and not any(map(callable, options.values()))


async def run_actor_in_subprocess(name: str, endpoint: ClockEndpoint, config: ActorConfig) -> None:
    """Run an actor in a subprocess until the clock at `endpoint` sends `Stop`.

    Raises:
        AgentError: The actor failed, or its process died. In the latter case the message contains `name`.
    """
    await run_child_process(name, _WORKER_MODULE, msgspec.json.encode(WorkerConfig(endpoint, config)))
