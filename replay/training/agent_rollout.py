"""Values replies by rollouts in which a log's original agents act, in place of the fallback policy."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replay.log.events import RunStarted
from replay.log.reader import Batch
from replay.playback.logged_moves import get_completion
from replay.training.logged_state import LoggedState, StateReference
from speedrun.agents.interface import Agent, collect_choices
from speedrun.agents.scripted_answers import sample_answer
from speedrun.constants import Kind
from speedrun.engine.answers import Answer, ReplayedAnswer, decode_answer, stack_seat_moves
from speedrun.engine.dealing import advance_deals
from speedrun.engine.rewards import compute_terminal_token_value
from speedrun.engine.rng import derive_stream_keys
from speedrun.engine.state import Array
from speedrun.engine.turns import build_turn_answer, decode_turns, pack_turns
from speedrun.errors import SpeedRunError, wrap_agent_errors
from speedrun.observations.conversation import ConversationBatch
from speedrun.observations.observation import Observation
from speedrun.planner.choices import decode_moves
from speedrun.planner.rollout import RolloutConfig

type AgentsByName = Mapping[str, Agent]


def resolve_rollout_agents[AgentT](header: RunStarted, players: Mapping[str, AgentT]) -> dict[int, AgentT]:
    """Return the agent of each unscripted seat of a run, by seat.

    Args:
        header: The run's header.
        players: The agents, keyed by the revision of their weights or by their name in the log.

    Raises:
        SpeedRunError: The run's pool has custom opponents, or `players` lacks one of the run's agents.
    """
    if header.has_custom_pool:
        raise SpeedRunError(
            f"run {header.run_id} has custom opponents in its pool, which cannot act in a reward's rollouts. "
            "Omit players to use the fallback policy for them."
        )
    agents_by_seat = {}
    for seat, assignment in enumerate(header.seats):
        if assignment.kind != Kind.UNKNOWN:
            continue
        agent = players.get(assignment.details.get("revision", ""), players.get(assignment.agent))
        if agent is None:
            raise SpeedRunError(
                f"{assignment.agent} played in run {header.run_id}, but is missing from players. "
                "Add it under that name or under the revision of its weights."
            )
        agents_by_seat[seat] = agent
    return agents_by_seat


class AgentRollouts:
    """The rollouts of several candidate replies from one logged state.

    There is one row per distinct choice and rollout index, and all choices share the same random draws. In the first
    turn, the other agents repeat their logged answers, which they gave without seeing the candidate. The scripted
    seats' choices and the later deals are sampled anew.

    Attributes:
        agents: The agent of each unscripted seat.
        pending_answers: Those seats' answers for the next turn, by seat.
        is_finished: Whether the rollouts have reached their depth or the end of the episode.
    """

    def __init__(
        self,
        batch: Batch,
        reference: StateReference,
        state: LoggedState,
        agents: Mapping[int, Agent],
        replies: Sequence[str],
        config: RolloutConfig,
    ) -> None:
        """Prepare the rollouts.

        Args:
            batch: The logged batch that holds the state.
            reference: The state's position in that batch, and the seat that gives `replies`.
            state: The state. Its histories, which must be those of the seats of `agents`, are modified in place.
            agents: The agent of each unscripted seat.
            replies: The candidates, which may contain duplicates.
            config: The depth, the number of rollouts per candidate, and the discount.
        """
        scenario = batch.run.header.scenario
        # The text of a message may affect the agents that read it, but the text of a move does not.
        choices = np.array(replies, object) if reference.talk_round else decode_moves(replies)
        _, first_indices, self._distinct_indices = np.unique(choices, return_index=True, return_inverse=True)
        self._row_count = len(first_indices) * config.rollout_count
        self._parameters_array = batch.run.parameters_array
        self._seat_count = scenario.seats
        self._seat = reference.seat
        self._config = config
        self._episodes = state.episode.repeat_episodes(self._row_count)
        if isinstance(self._episodes, ConversationBatch):
            self._episodes.forecast_scores[:] = 0  # Earlier forecasts are no part of a candidate's value.
        self._returns = np.zeros(self._row_count)
        self._step_count = 0

        self._histories = state.histories
        for history in self._histories.values():
            history.repeat_episode(self._row_count)

        rollout_keys = derive_stream_keys(state.seed, "train", range(config.rollout_count), self._seat_count)
        row_keys = np.tile(rollout_keys, (len(first_indices), 1))
        self._world_keys = row_keys[:, 0].copy()
        self._episodes.state.private["key"] = row_keys[:, 1:]

        self.agents = agents
        self.pending_answers = {seat: self._repeat_logged_answer(batch, reference, state, seat) for seat in agents}
        row_replies = [replies[index] for index in first_indices.repeat(config.rollout_count).tolist()]
        self.pending_answers[self._seat] = Answer.from_choices(row_replies)
        self.is_finished = False

    def _repeat_logged_answer(self, batch: Batch, reference: StateReference, state: LoggedState, seat: int) -> Answer:
        """Return an answer that has the logged choice of `seat` in every row."""
        if not reference.talk_round:
            moves = state.step.decode_moves()[:, seat].repeat(self._row_count)
            return ReplayedAnswer.from_logged(Answer.from_moves(moves), moves)
        answer = state.step.event.talk[reference.talk_round - 1][seat]
        rows = batch.get_row_slice(reference.episode)
        messages = decode_turns(answer, batch.run.header.scenario, seat, len(batch.episode_range), rows).messages
        packed_messages = pack_turns(messages.repeat(self._row_count, axis=0)).actions
        return Answer(packed_messages, [get_completion(answer, rows.start)] * self._row_count)

    @property
    def is_talking(self) -> bool:
        """Whether the next turn is a talk round."""
        return isinstance(self._episodes, ConversationBatch) and self._episodes.is_talking

    def play_turn(self) -> dict[int, list[Observation]]:
        """Play `pending_answers`, and return the agents' next observations by seat, or nothing after the last step."""
        episodes = self._episodes
        answers = [self._select_answer(seat) for seat in range(self._seat_count)]
        self.pending_answers = {}
        if isinstance(episodes, ConversationBatch) and episodes.is_talking:
            episodes.play_turn(answers)
        else:
            self._play_moves(stack_seat_moves([decode_answer(answer, self._row_count) for answer in answers]))
        if self.is_finished:
            return {}
        for seat, history in self._histories.items():
            history.append_view(episodes.get_view(seat))
        return {seat: history.build_observations() for seat, history in self._histories.items()}

    def _play_moves(self, moves: Array) -> None:
        """Resolve the step, and deal the next one unless the rollouts end."""
        episodes = self._episodes
        outcomes = episodes.resolve_step(moves)[:, self._seat]
        discount = self._config.discount**self._step_count
        self._returns += discount * outcomes["reward"]
        self._step_count += 1
        if episodes.steps_played == episodes.horizon:  # The reward of the last step already includes the tokens.
            self.is_finished = True
        elif self._step_count == self._config.depth:
            self.is_finished = True
            parameters = self._parameters_array[0]
            reward_per_token = compute_terminal_token_value(parameters, 1, parameters.reward.utility)
            self._returns += discount * reward_per_token * outcomes["tokens"]
        else:
            advance_deals(self._parameters_array, self._world_keys, episodes.state.deal)
            episodes.apply_deal(episodes.state.deal)

    def compute_values(self) -> Array:
        """Return the mean return of each candidate. Call it once `is_finished` is true."""
        mean_returns = self._returns.reshape(-1, self._config.rollout_count).mean(axis=1)
        return np.asarray(mean_returns[self._distinct_indices])

    def _select_answer(self, seat: int) -> Answer:
        if seat in self.pending_answers:
            return self.pending_answers[seat]
        episodes = self._episodes
        get_view = episodes.get_scripted_view if isinstance(episodes, ConversationBatch) else episodes.get_view
        return sample_answer(self._parameters_array, get_view(seat))


class _AnswerRequest(NamedTuple):
    rollouts: AgentRollouts
    seat: int
    observations: list[Observation]


def run_agent_rollouts(all_rollouts: Sequence[AgentRollouts]) -> None:
    """Play `all_rollouts` to their ends in lockstep, so that each agent answers few large batches."""
    while unfinished := [rollouts for rollouts in all_rollouts if not rollouts.is_finished]:
        # An agent need not be hashable, so requests are grouped by its identity.
        grouped_requests: dict[tuple[int, bool], list[_AnswerRequest]] = defaultdict(list)
        for rollouts in unfinished:
            for seat, observations in rollouts.play_turn().items():
                request = _AnswerRequest(rollouts, seat, observations)
                grouped_requests[id(rollouts.agents[seat]), rollouts.is_talking].append(request)
        for (_, is_talking), requests in grouped_requests.items():
            _answer_requests(requests, is_talking)


def _answer_requests(requests: Sequence[_AnswerRequest], is_talking: bool) -> None:
    """Call the agent of `requests` once with all their observations, and store its answers in their rollouts."""
    agent = requests[0].rollouts.agents[requests[0].seat]
    observations = [observation for request in requests for observation in request.observations]
    build_answer = build_turn_answer if is_talking else Answer.from_choices
    with wrap_agent_errors(getattr(agent, "agent_name", "in a rollout")):
        choices = list(collect_choices(agent, observations, is_talking=is_talking))
        if len(choices) != len(observations):
            raise ValueError(f"expected {len(observations)} choices, one per observation, but got {len(choices)}")
        start = 0
        for request in requests:
            stop = start + len(request.observations)
            request.rollouts.pending_answers[request.seat] = build_answer(choices[start:stop])
            start = stop
