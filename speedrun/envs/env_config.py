"""The arguments of an environment's constructor and of its `reset`, and the range of a numeric action."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, TypedDict

from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import ScenarioSource, load_scenario, resolve_pool_name
from speedrun.constants import LOCATIONS, SIGNALS, STRATEGIES, Kind, Split, validate_split
from speedrun.engine.parameters import build_parameters
from speedrun.envs.talk_encoding import list_message_limits
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import validate_integer

ACTION_FIELD_COUNT = 4


class EnvConfig:
    """The settings that are constant across episodes. Nothing modifies them, so environments may share an instance.

    Attributes:
        scenario: The complete scenario.
        public_scenario: The scenario without its pools, which is the version that agents observe.
        parameters_array: The scenario as the record that compiled code reads.
        pool: The name of the initial opponent pool.
        split: The split from which worlds are generated.
        controlled_seats: The seats that the caller controls, in ascending order.
        pool_seats: The seats that the pool fills.
        seat_kinds: For each seat, `Kind.UNKNOWN` if the caller controls it, or None if the pool fills it.
    """

    def __init__(self, scenario: ScenarioSource, pool: str | None, split: Split, seats: Iterable[int] | None) -> None:
        """Load the scenario and validate the other arguments against it.

        Args:
            scenario: Any source that `load_scenario` accepts.
            pool: The name of an opponent pool, or None for the default pool.
            split: The split from which worlds are generated.
            seats: The seats that the caller controls, or None for every seat.

        Raises:
            SpeedRunError: An argument is invalid, or `seats` does not include 0.
        """
        self.scenario = load_scenario(scenario)
        self.public_scenario = self.scenario.copy_without_pools()
        self.parameters_array = build_parameters(self.scenario)
        validate_split(split)
        self.split = split
        self.pool = resolve_pool_name(pool, self.scenario)

        all_seats = range(self.scenario.seats)
        requested_seats = list(all_seats if seats is None else seats)
        for seat in requested_seats:
            validate_integer("each item of seats", seat, 0, self.scenario.seats - 1)
        if 0 not in requested_seats:
            raise SpeedRunError(f"seats must include 0, because the pool never fills seat 0; got {requested_seats}")
        self.controlled_seats = tuple(sorted(set(map(int, requested_seats))))
        self.pool_seats = tuple(seat for seat in all_seats if seat not in self.controlled_seats)
        self.seat_kinds = [Kind.UNKNOWN if seat in self.controlled_seats else None for seat in all_seats]

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Omit `parameters_array`: Numba retains every dtype object that it sees, and unpickling creates new ones."""
        return {name: value for name, value in vars(self).items() if name != "parameters_array"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.parameters_array = build_parameters(self.scenario)

    def has_custom_opponents(self, pool: str) -> bool:
        """Return whether `pool` fills at least one seat and contains an opponent that is user code."""
        return bool(self.pool_seats and self.scenario.pools[pool].custom_opponents)


class ResetOptions(TypedDict, total=False):
    """The `options` argument of `reset`.

    Attributes:
        pool: The opponent pool of this episode and of later ones.
        episode: The index of the episode to play, among those of the current seed.
    """

    pool: str | None
    episode: int | None


def parse_reset_options(options: Mapping[str, Any] | None, *, strict: bool = True) -> ResetOptions:
    """Return the supported keys of `options`. `BatchEnv.reset` validates their values.

    Raises:
        SpeedRunError: `strict` is true and `options` has an unsupported key.
    """
    reset_options: ResetOptions = {}
    for name, value in (options or {}).items():
        if name == "pool":
            reset_options["pool"] = value
        elif name == "episode":
            reset_options["episode"] = value
        elif strict:
            raise SpeedRunError(f"the options of reset are 'pool' and 'episode', not {name!r}")
    return reset_options


def list_action_limits(scenario: Scenario) -> list[int]:
    """Return the exclusive upper bounds of an action's location, strategy, offer and signal, and of any messages."""
    return [
        len(LOCATIONS),
        len(STRATEGIES),
        scenario.tokens.max_offer + 1,
        len(SIGNALS),
        *list_message_limits(scenario),
    ]
