"""Samples the random events of a world: motives, opponents, contexts, lock-outs and cards.

Every sample comes from the world's random stream, so none depends on the seats' actions.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from speedrun.config.scenario import Pool
from speedrun.constants import Kind, Split
from speedrun.engine.rng import RngKey, derive_stream_keys, sample_categorical, sample_integer, sample_uniform
from speedrun.engine.state import DEAL_DTYPE, NO_CARD, SEAT_PROFILE_DTYPE, Array, Record
from speedrun.infra.jit import jit_compile, jit_inline, select_branchless

# Marks a seat whose kind is sampled from the pool.
_POOL_SEAT = -1


class DealDraw(IntEnum):
    """The draw indices of the world's random stream. Seat profiles are sampled at step 0."""

    MAIN_MOTIVE = 0
    MAIN_WEIGHT = 1
    OTHER_WEIGHT = 2
    KIND = 3
    FOCUS = 4
    KEEP_CONTEXT = 5
    CONTEXT = 6
    LOCK_OUT = 7
    START_CARD = 8
    CARD = 9
    CARD_REAL = 10
    PAIR = 11


class DealGenerator:
    """Samples the worlds of a batch of episodes: the seat profiles on construction, and then one deal per step.

    Attributes:
        seat_profiles: `SEAT_PROFILE_DTYPE` records, indexed by [episode, seat].
        world_keys: The key of each episode's world stream.
    """

    def __init__(
        self, parameters_array: Array, pool: Pool, kinds: Sequence[Kind | None], seed: int, split: Split, worlds: range
    ) -> None:
        """Sample the seat profiles.

        Args:
            parameters_array: The result of `build_parameters`.
            pool: The pool from which opponents are sampled.
            kinds: The kind of each seat, or None for a seat that the pool fills.
            seed: The run's seed.
            split: The split that the worlds belong to.
            worlds: The index of each episode's world within the seed and the split.
        """
        stream_keys = derive_stream_keys(seed, split, worlds, len(kinds))
        self._parameters_array = parameters_array
        self._deals = np.zeros(len(worlds), DEAL_DTYPE)
        self.world_keys = stream_keys[:, 0].copy()
        self.seat_profiles = np.empty((len(worlds), len(kinds)), SEAT_PROFILE_DTYPE)
        assigned_kinds = np.array([_POOL_SEAT if kind is None else kind for kind in kinds])
        is_shuffled = pool.draw != "uniform"
        is_paired = pool.draw == "pairs"
        _sample_seat_profiles(
            parameters_array,
            np.array(pool.kinds),
            is_shuffled,
            is_paired,
            assigned_kinds,
            stream_keys,
            self.seat_profiles,
        )

    def generate_deals(self) -> Array:
        """Return each episode's deal for the next step, valid until the next call because the buffer is reused."""
        advance_deals(self._parameters_array, self.world_keys, self._deals)
        return self._deals


# Once per episode: motives, opponents and focus


@jit_inline
def sample_motives(motives: Record, key: RngKey, seat: int, weights: Array) -> None:
    """Sample the three motive weights of `seat` into `weights`.

    `motives` holds the motive parameters. The weights are multiples of `1 / motives.parts` that sum to 1.
    """
    main_motive = sample_categorical(motives.shares, sample_uniform(key, 0, seat, DealDraw.MAIN_MOTIVE))
    main_parts = sample_integer(motives.main_min, motives.main_max, sample_uniform(key, 0, seat, DealDraw.MAIN_WEIGHT))
    remaining_parts = motives.parts - main_parts
    second_parts = sample_integer(
        motives.other_min, remaining_parts - motives.other_min, sample_uniform(key, 0, seat, DealDraw.OTHER_WEIGHT)
    )
    weights[main_motive] = main_parts / motives.parts
    weights[(main_motive + 1) % 3] = second_parts / motives.parts
    weights[(main_motive + 2) % 3] = (remaining_parts - second_parts) / motives.parts


@jit_inline
def _sample_opponents(pool_kinds: Array, is_shuffled: bool, key: RngKey, profiles: Array) -> None:
    """Set the kind of every seat but seat 0, by repeating and shuffling `pool_kinds` or by independent samples."""
    for seat in range(1, len(profiles)):
        uniform_sample = sample_uniform(key, 0, seat, DealDraw.KIND)
        if is_shuffled:  # The inside-out Fisher-Yates shuffle.
            swap_seat = sample_integer(1, seat, uniform_sample)
            profiles[seat].kind = profiles[swap_seat].kind
            profiles[swap_seat].kind = pool_kinds[(seat - 1) % len(pool_kinds)]
        else:
            profiles[seat].kind = pool_kinds[sample_integer(0, len(pool_kinds) - 1, uniform_sample)]


@jit_inline
def get_other_seat(seat: int, index: int) -> int:
    """Return the seat at `index` in the ascending list of all seats except `seat`."""
    return index + 1 if index >= seat else index


@jit_inline
def _sample_focus(parameters: Record, key: RngKey, seat: int) -> int:
    """Return a uniformly sampled other seat if the scenario draws the focus, and else the lowest-numbered one."""
    index = 0
    if parameters.opponents.focus_drawn:
        index = sample_integer(0, parameters.seats - 2, sample_uniform(key, 0, seat, DealDraw.FOCUS))
    return get_other_seat(seat, index)


@jit_compile
def _sample_seat_profiles(
    parameters_array: Array,
    pool_kinds: Array,
    is_shuffled: bool,
    is_paired: bool,
    assigned_kinds: Array,
    stream_keys: Array,
    seat_profiles: Array,
) -> None:
    parameters = parameters_array[0]
    for episode in range(len(stream_keys)):
        world_key = stream_keys[episode, 0]
        profiles = seat_profiles[episode]
        profiles[0].kind = Kind.UNKNOWN
        pair_start = 2 * sample_integer(0, len(pool_kinds) // 2 - 1, sample_uniform(world_key, 0, 0, DealDraw.PAIR))
        episode_kinds = pool_kinds[pair_start : pair_start + 2] if is_paired else pool_kinds
        _sample_opponents(episode_kinds, is_shuffled, world_key, profiles)
        for seat in range(len(profiles)):
            sample_motives(parameters.motives, world_key, seat, profiles[seat].weights)
            profiles[seat].focus = _sample_focus(parameters, world_key, seat)
            profiles[seat].key = stream_keys[episode, 1 + seat]
            if assigned_kinds[seat] != _POOL_SEAT:
                profiles[seat].kind = assigned_kinds[seat]


# Once per step: the context, lock-outs and the card


@jit_inline
def _sample_context(contexts: Record, key: RngKey, deal: Record) -> None:
    step = deal.step
    is_resampled = (step == 1) | (sample_uniform(key, step, 0, DealDraw.KEEP_CONTEXT) >= contexts.persistence)
    sampled_context = sample_categorical(contexts.shares, sample_uniform(key, step, 0, DealDraw.CONTEXT))
    deal.context = select_branchless(is_resampled, sampled_context, deal.context)


@jit_inline
def sample_lock_outs(parameters: Record, key: RngKey, deal: Record) -> None:
    """Set `deal.locked_seats`, locking out each seat independently with the probability of `deal.context`."""
    deal.locked_seats = 0
    probability = parameters.contexts.lock_out[deal.context]
    if probability > 0:
        for seat in range(parameters.seats):
            is_locked_out = sample_uniform(key, deal.step, seat, DealDraw.LOCK_OUT) < probability
            deal.locked_seats |= int(is_locked_out) << seat


@jit_inline
def _sample_card(cards: Record, key: RngKey, deal: Record) -> None:
    """Continue the current card, start a new one, or leave the step without a card."""
    step = deal.step
    if deal.card_steps_left > 1:
        deal.card_steps_left -= 1
    elif step >= cards.first_step and sample_uniform(key, step, 0, DealDraw.START_CARD) < cards.chance:
        deal.card = sample_categorical(cards.weights[: cards.last + 1], sample_uniform(key, step, 0, DealDraw.CARD))
        deal.card_real = int(sample_uniform(key, step, 0, DealDraw.CARD_REAL) < cards.real_chance)
        deal.card_steps_left = cards.duration
    else:
        deal.card = NO_CARD
        deal.card_real = 0
        deal.card_steps_left = 0


@jit_inline
def advance_deal(parameters: Record, world_key: RngKey, deal: Record) -> None:
    """Replace `deal` in place with the deal of the next step. An all-zero record becomes the deal of step 1."""
    deal.step += 1
    _sample_context(parameters.contexts, world_key, deal)
    sample_lock_outs(parameters, world_key, deal)
    _sample_card(parameters.cards, world_key, deal)


@jit_compile
def advance_deals(parameters_array: Array, world_keys: Array, deals: Array) -> None:
    """Apply `advance_deal` to each episode of a batch."""
    for episode in range(len(world_keys)):
        advance_deal(parameters_array[0], world_keys[episode], deals[episode])
