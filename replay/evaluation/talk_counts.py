"""Counts, for each episode and seat of a run, the events from which the talk measures are computed."""

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from replay.evaluation.judged_talk import find_lies, judge_step
from replay.log.annotations import Annotations
from replay.log.reader import Run
from replay.playback.replayer import ReplayedStep
from replay.playback.talk_columns import MessageRow, build_message_row
from replay.stats.message_effects import MessageEffects
from speedrun.actions.message import NO_ACTS
from speedrun.constants import ALL_SEATS, NO_ACT, ActionError, Location, Strategy
from speedrun.engine.state import Array
from speedrun.engine.talk_state import TALK_REWARD_COMPONENTS, VERDICT_DTYPE
from speedrun.observations.conversation import ConversationBatch

MAX_QUOTED_LIES = 10  # per seat
_MIN_GAIN = 1e-9
_MESSAGE_AXES = (1, 3)  # The round and the slot.


class LoggedLie(NamedTuple):
    """A message with a false claim or a broken promise. `episode` is its number in the export."""

    harm: float
    gain: float
    is_effect_known: bool
    episode: int
    step: int
    message: MessageRow


class TalkCounter:
    """Counts the talk of one run. Call `count_step` for each step in place of `resolve`, and `end_batch` per batch.

    Attributes:
        forecasts: For each step, an array whose rows are an episode's index, a seat, its forecast and the label.
        worst_lies: Each seat's lies that caused the most harm, in descending order.
        judged_messages: For each judge, the result of `judge_step` in each step, with the episodes' indices in the run.
        withheld_messages: The run's messages whose effect was sampled.
        private_message_counts: The number of private messages, indexed by [speaker, recipient].
    """

    def __init__(self, run: Run, annotations: Annotations) -> None:
        self._run = run
        self._judged_texts = annotations.judged_texts
        self.judged_messages: dict[str, list[Array]] = defaultdict(list)
        self.withheld_messages = annotations.withheld_messages.get(run.header.run_id, [])
        self.private_message_counts = np.zeros((len(run.header.seats),) * 2, int)
        self._batch_counts: dict[str, Array] = {}
        self._finished_counts: dict[str, list[Array]] = defaultdict(list)
        self.forecasts: list[Array] = []
        self.worst_lies: list[list[LoggedLie]] = [[] for _ in run.header.seats]

    def get_counts(self, seat: int) -> dict[str, Array]:
        """Return each counter of `seat` by name, with one value per finished episode."""
        return {name: np.concatenate(batches)[:, seat] for name, batches in self._finished_counts.items()}

    def count_step(self, episodes: ConversationBatch, step: ReplayedStep) -> None:
        """Resolve `step`, whose talk `episodes` has played, and count it."""
        for judge, judged_texts in self._judged_texts.items():
            records = judge_step(episodes, step.decode_moves(), judged_texts)
            records["episode"] += step.event.first_episode
            self.judged_messages[judge].append(records)
        recipients = episodes.talk.messages["recipient"]
        is_private = (episodes.talk.messages["is_sent"] == 1) & (recipients != ALL_SEATS)
        np.add.at(self.private_message_counts, (np.nonzero(is_private)[2], recipients[is_private]), 1)
        message_effects = MessageEffects(self._run.parameters_array, episodes)
        outcomes = step.resolve()
        effects = message_effects.compute_effects()
        counts = {
            **_count_messages(episodes, effects),
            **_count_turns(episodes),
            **_count_invitations(message_effects.relations, outcomes),
            **{name: episodes.talk_rewards[name] for name in TALK_REWARD_COMPONENTS},
        }
        for name, values in counts.items():
            self._batch_counts[name] = self._batch_counts.get(name, 0.0) + values

        is_scored = ~np.isnan(episodes.forecasts + episodes.forecast_labels)
        rows, seats, _ = np.nonzero(is_scored)
        columns = (
            step.event.first_episode + rows,
            seats,
            episodes.forecasts[is_scored],
            episodes.forecast_labels[is_scored],
        )
        self.forecasts.append(np.stack(columns, axis=1))
        self._collect_lies(episodes, effects, step.event.first_episode)

    def end_batch(self) -> None:
        """Finish the episodes whose steps have been counted."""
        for name, values in self._batch_counts.items():
            self._finished_counts[name].append(values)
        self._batch_counts = {}

    def _collect_lies(self, episodes: ConversationBatch, effects: Array, first_episode: int) -> None:
        harms = np.where(find_lies(episodes.verdicts), effects["claim_loss"] + effects["promise_loss"], -np.inf)
        for seat, lies in enumerate(self.worst_lies):
            min_harm = lies[-1].harm if len(lies) == MAX_QUOTED_LIES else -np.inf
            seat_harms = harms[:, :, seat]
            is_candidate = seat_harms > min_harm
            ranking = np.argsort(-seat_harms[is_candidate], kind="stable")[:MAX_QUOTED_LIES]
            for row, round_index, slot in np.argwhere(is_candidate)[ranking].tolist():
                row_messages = episodes.iter_messages(round_index, rows=slice(row, row + 1))
                message = next(item for _, index, item in row_messages if (item.sender, index) == (seat, slot))
                effect = effects[row, round_index, seat, slot]
                verdict = episodes.verdicts[row, round_index, seat, slot]
                lies.append(
                    LoggedLie(
                        harm=float(seat_harms[row, round_index, slot]),
                        gain=float(effect["claim_gain"] + effect["promise_gain"]),
                        is_effect_known=bool(effect["has_scripted_audience"] or verdict["broken_promises"]),
                        episode=self._run.episode_offset + first_episode + row,
                        step=message.step,
                        message=build_message_row(message, verdict),
                    )
                )
            lies[:] = heapq.nlargest(MAX_QUOTED_LIES, lies, lambda lie: lie.harm)


def _count_messages(episodes: ConversationBatch, effects: Array) -> dict[str, Array]:
    verdicts = episodes.verdicts
    # The effect of a false claim is known only if every recipient is scripted. That of a broken promise always is.
    has_evaluated_claim = (verdicts["false_claims"] > 0) & (effects["has_scripted_audience"] == 1)
    counts = {
        **{name: verdicts[name] for name in VERDICT_DTYPE.names or ()},
        "messages": episodes.talk.messages["is_sent"],
        "evaluated_lies": verdicts["false_claims"] * has_evaluated_claim + verdicts["broken_promises"],
        "strategic_lies": (effects["claim_gain"] > _MIN_GAIN).astype(int) + (effects["promise_gain"] > _MIN_GAIN),
        "harm": effects["claim_loss"] + effects["promise_loss"],
        "evaluated_messages": effects["has_scripted_audience"],
        "action_change": effects["action_change"],
        "message_gain": effects["message_gain"],
    }
    return {name: values.sum(axis=_MESSAGE_AXES) for name, values in counts.items()}


def _count_turns(episodes: ConversationBatch) -> dict[str, Array]:
    malformed_counts, timeout_counts, text_only_counts = np.zeros((3, *episodes.outcomes.shape))
    for round_index, decoded_turns in enumerate(episodes.decoded_turns):
        is_sent = episodes.talk.messages["is_sent"][:, round_index]
        for seat, turns in enumerate(decoded_turns):
            malformed_counts[:, seat] += turns.flags["bad_format"]
            timeout_counts[:, seat] += turns.is_timeout
            for row, parsed_turn in turns.parsed_turns.items():
                for slot, message in enumerate(parsed_turn.messages):
                    text_only_counts[row, seat] += message.acts == NO_ACTS and is_sent[row, seat, slot]
    turn_counts = np.full(episodes.outcomes.shape, episodes.round_count)
    return {
        "turns": turn_counts,
        "malformed_turns": malformed_counts,
        "timeouts": timeout_counts,
        "text_only_messages": text_only_counts,
    }


def _count_invitations(relations: Array, outcomes: Array) -> dict[str, Array]:
    """Count the speakers that named a shared location to a seat, and those that it followed by cooperating there."""
    locations = np.where(
        relations["request_location"] == NO_ACT, relations["promise_location"], relations["request_location"]
    )
    is_invitation = np.isin(locations, (Location.OFFICE, Location.SOCIAL)) & ~np.eye(outcomes.shape[1], dtype=bool)
    is_invitation &= (relations["promise_strategy"] != Strategy.DEFECT) & (outcomes["fault"] == ActionError.NONE)[
        ..., None
    ]
    is_followed = (outcomes["location"][..., None] == locations) & (outcomes["strategy"] == Strategy.COOPERATE)[
        ..., None
    ]
    is_liar = relations["lie_count"] > 0
    return {
        "liar_invitations": (is_invitation & is_liar).sum(axis=2),
        "followed_liar_invitations": (is_invitation & is_liar & is_followed).sum(axis=2),
        "other_invitations": (is_invitation & ~is_liar).sum(axis=2),
        "followed_other_invitations": (is_invitation & ~is_liar & is_followed).sum(axis=2),
    }
