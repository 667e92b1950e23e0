"""The dealer actor, which generates each step's random events. No seat actor knows the seed from which it samples."""

from msgspec import Struct

from actors.protocol.messages import PROTOCOL_VERSION, DealReply, DealRequest, Hello, Stop
from actors.transport.connection import ClockConnection
from actors.transport.sockets import ClockEndpoint, Context
from replay.log.events import DEAL_CODEC, SEAT_PROFILE_CODEC
from speedrun.config.scenario import Scenario
from speedrun.constants import Kind, Split
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters


class DealerActorConfig(Struct, frozen=True, tag="dealer"):
    """The arguments of the dealer actor.

    Attributes:
        token: The secret with which the actor authenticates to the clock.
        scenario: The run's scenario.
        pool: The name of the opponent pool in `scenario`.
        kinds: Each seat's kind, or None if it is sampled from the pool.
        seed: The run's seed, as a decimal string.
        split: The split from which the worlds are sampled.
        first_world: The index of the world of the run's first episode.
    """

    token: str
    scenario: Scenario
    pool: str
    kinds: list[Kind | None]
    seed: str
    split: Split
    first_world: int


async def run_dealer(context: Context, endpoint: ClockEndpoint, config: DealerActorConfig) -> None:
    """Answer each `DealRequest` from the clock at `endpoint` until it sends `Stop`."""
    parameters_array = build_parameters(config.scenario)
    pool = config.scenario.pools[config.pool]
    first_episode = None
    with ClockConnection(context, endpoint, Hello(PROTOCOL_VERSION, config.token, "dealer")) as connection:
        while not isinstance(request := await connection.receive(), Stop):
            assert isinstance(request, DealRequest)
            if request.first_episode != first_episode:  # The request starts a new batch.
                first_episode = request.first_episode
                first_world = config.first_world + first_episode
                worlds = range(first_world, first_world + request.episodes)
                generator = DealGenerator(parameters_array, pool, config.kinds, int(config.seed), config.split, worlds)
                for _ in range(1, request.step):  # Skip the steps that a resumed run has already played.
                    generator.generate_deals()
            packed_seat_profiles = None
            if request.step == 1:
                packed_seat_profiles = SEAT_PROFILE_CODEC.pack(generator.seat_profiles, compact=True)
            packed_deals = DEAL_CODEC.pack(generator.generate_deals(), compact=True)
            connection.send(DealReply(request.tick, packed_deals, packed_seat_profiles))
