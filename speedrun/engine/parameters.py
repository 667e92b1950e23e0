"""Converts a `Scenario` to the NumPy record from which compiled code reads the game's parameters.

Throughout the code, `parameters_array` is the one-element array that `build_parameters` returns, and `parameters` is
its element.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence

import msgspec
import numpy as np
from msgspec.structs import asdict, astuple

from speedrun.config.scenario import Scenario, SharedPayoffs
from speedrun.config.section import MAX_CARDS, Payoff, SeatIndices
from speedrun.constants import LOCATIONS, MOTIVES, Situation
from speedrun.engine.state import MAX_TRUST, Array, create_record_dtype

# The value of each field of a record: a number, an array, or a dict for a nested record.
type _FieldValues = Mapping[str, object]
# The name and type of each field of a record.
type _FieldTypes = tuple[tuple[str, Hashable], ...]


def build_parameters(scenario: Scenario) -> Array:
    """Convert a validated scenario to an array of one record.

    Numba unboxes an array much faster than a bare record. The dtype is the same for every validated scenario, so a new
    scenario causes no compilation.
    """
    values = _collect_field_values(scenario)
    return np.array([_convert_to_tuple(values)], _get_cached_dtype(_infer_field_types(values)))


def _collect_field_values(scenario: Scenario) -> _FieldValues:
    context_rules = scenario.contexts.ordered_rules
    base_payoffs = np.array([_list_payoffs_by_situation(getattr(scenario.payoffs, name)) for name in LOCATIONS])
    context_modifiers = np.array([context.modifiers for context in context_rules])
    opponents = msgspec.to_builtins(scenario.opponents)
    opponents["focus_drawn"] = int(opponents.pop("focus") == "drawn")
    talk = scenario.talk
    return {
        "seats": scenario.seats,
        "steps": scenario.steps,
        "motives": _collect_motive_values(scenario),
        "payoffs": base_payoffs * context_modifiers[:, None, None],  # [context, location, situation, motive]
        "contexts": {
            "persistence": scenario.contexts.persistence,
            "shares": np.array([context.share for context in context_rules]),
            "lock_out": np.array([context.lock_out for context in context_rules]),
        },
        "cards": _collect_card_values(scenario),
        "tokens": asdict(scenario.tokens),
        "trust": {name: round(value * MAX_TRUST) for name, value in asdict(scenario.trust).items()},
        "reward": asdict(scenario.reward),
        "withheld": {name: _build_seat_mask(seats) for name, seats in asdict(scenario.withheld).items()},
        "opponents": opponents,
        "talk": {
            "rounds": talk.rounds if talk else 0,
            "max_messages": talk.max_messages if talk else 0,
            "private": int(talk.private) if talk else 0,
        },
    }


def _collect_motive_values(scenario: Scenario) -> _FieldValues:
    """Return the motive parameters, with each weight limit as an integer number of parts."""
    motives = scenario.motives
    return {
        "shares": np.array([getattr(motives, motive) for motive in MOTIVES]),
        "parts": motives.parts,
        "main_min": round(motives.main_min * motives.parts),
        "main_max": round(motives.main_max * motives.parts),
        "other_min": round(motives.other_min * motives.parts),
    }


def _collect_card_values(scenario: Scenario) -> _FieldValues:
    cards = scenario.cards
    deck = cards.deck.values()
    locations = _build_card_array([LOCATIONS.index(card.location) for card in deck], no_card_value=-1)
    factors = _build_card_array([card.factor for card in deck], no_card_value=1.0)
    is_card_location = locations[:, None] == range(len(LOCATIONS))
    return {
        "first_step": cards.first_step,
        "chance": cards.chance,
        "duration": cards.duration,
        "real_chance": cards.real_chance,
        "informed_seats": _build_seat_mask(cards.informed_seats) & ~_build_seat_mask(scenario.withheld.note),
        "rotate_note": int(cards.rotate_note),
        "last": len(deck),  # The highest card number.
        "weights": _build_card_array([card.weight for card in deck], no_card_value=0.0),
        "locations": locations,
        "factors": np.where(is_card_location, factors[:, None], 1.0),  # [card, location]
    }


def _build_seat_mask(seats: SeatIndices) -> int:
    return sum(1 << seat for seat in set(seats))


def _list_payoffs_by_situation(payoffs: Payoff | SharedPayoffs) -> tuple[Payoff, ...]:
    return astuple(payoffs) if isinstance(payoffs, SharedPayoffs) else (payoffs,) * len(Situation)


def _build_card_array(values: Sequence[float], no_card_value: float) -> Array:
    """Return `values` indexed by card number, padded so that the length does not depend on the deck."""
    padding = [no_card_value] * (MAX_CARDS - len(values))
    return np.array([no_card_value, *values, *padding])


def _infer_field_types(values: _FieldValues) -> _FieldTypes:
    return tuple((name, _infer_field_type(value)) for name, value in values.items())


def _infer_field_type(value: object) -> Hashable:
    if isinstance(value, dict):
        return _get_cached_dtype(_infer_field_types(value))
    array = np.asarray(value)
    return array.dtype, array.shape


@functools.cache
def _get_cached_dtype(field_types: _FieldTypes) -> np.dtype[np.void]:
    """Return one dtype object per layout, because Numba never frees a dtype object that it has seen."""
    return create_record_dtype(**dict(field_types))


def _convert_to_tuple(values: _FieldValues) -> tuple[object, ...]:
    return tuple(_convert_to_tuple(value) if isinstance(value, dict) else value for value in values.values())
