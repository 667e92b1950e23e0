"""Plays a seat of a pool that has other opponents than scripted policies: users' code, models or the planner."""

from collections.abc import Mapping, Sequence
from typing import override

import numpy as np
from msgspec.structs import replace

from actors.agents.players import PlanningPlayer, Player, ScriptedPlayer
from actors.agents.python_player import PythonPlayer
from actors.agents.spec import POOL
from actors.infra.async_bridge import run_in_thread
from actors.protocol.messages import Hello, Welcome
from speedrun.agents.custom_opponents import CustomOpponentSeat, load_opponents
from speedrun.constants import Kind
from speedrun.engine.answers import MOVE_CODEC, Answer
from speedrun.engine.state import Array, View
from speedrun.engine.turns import MESSAGE_CODEC
from speedrun.infra.user_code.fingerprints import extract_fingerprint, merge_fingerprints
from speedrun.observations.observation import ObservationHistory


class MixedPoolPlayer(ScriptedPlayer):
    """Lets each opponent answer for the episodes in which the dealer has drawn it."""

    def __init__(self, custom_opponents: Sequence[str], players: Mapping[str, Player]) -> None:
        """Load the users' code.

        Args:
            custom_opponents: The value of `Pool.custom_opponents`.
            players: The player of each of those that is not a `file.py:name` or a `module:name`.
        """
        super().__init__(POOL, None)
        self._names = list(custom_opponents)
        self._players = players
        code_by_name = load_opponents([name for name in custom_opponents if name not in players])
        self._seat = CustomOpponentSeat(code_by_name, custom_opponents)

    @override
    def build_hello(self, token: str) -> Hello:
        hello = super().build_hello(token)
        hellos = {self._names.index(name): player.build_hello(token) for name, player in self._players.items()}
        fingerprints = [self._seat.code_fingerprint]
        for index, opponent_hello in hellos.items():
            fingerprints.append(extract_fingerprint(opponent_hello.details))
            settings = {key: value for key, value in opponent_hello.details.items() if key not in fingerprints[-1]}
            settings["agent"] = opponent_hello.agent
            hello.details.update({f"opponent {index} {key}": value for key, value in settings.items()})
        hello.details.update(merge_fingerprints(fingerprints))
        batch_size = min(item.batch for item in (hello, *hellos.values()))
        return replace(hello, batch=batch_size, replies=any(item.replies for item in hellos.values()))

    @override
    def start_run(self, welcome: Welcome) -> None:
        super().start_run(welcome)
        self._scenario = welcome.scenario
        for player in self._players.values():
            player.start_run(welcome)

    @override
    def observe(self, view: View, first_episode: int) -> None:
        self._seat.observe(view, self._scenario, first_episode)
        if view.is_first:
            kinds = view.private["kind"]
            rows_by_player = {
                player: np.flatnonzero(kinds == ~self._names.index(name)) for name, player in self._players.items()
            }
            self._rows_by_player = {player: rows for player, rows in rows_by_player.items() if len(rows)}
        for player, rows in self._rows_by_player.items():
            if isinstance(player, PlanningPlayer):
                player.observe(_select_view_rows(view, rows), first_episode)

    @override
    def observe_replies(self, replies: list[str | None]) -> None:
        self._seat.history.replies.append(replies)

    @override
    async def compute_answer(self, view: View) -> Answer:
        answer = await run_in_thread(self._seat.compute_answer, self._parameters_array, view)
        for player, rows in self._rows_by_player.items():
            if isinstance(player, PythonPlayer):
                observations = _build_observations(self._seat.history, rows)
                part = await player.answer_observations(
                    observations, is_talking=view.is_talk_turn, has_talk=bool(view.talk)
                )
            else:
                part = await player.compute_answer(_select_view_rows(view, rows))
            answer = _overwrite_rows(answer, part, rows, view)
        return answer

    @override
    async def end_episodes(self) -> None:
        await run_in_thread(self._seat.end_episodes)
        for player, rows in self._rows_by_player.items():
            if isinstance(player, PythonPlayer):
                await player.end_observed_episodes(_build_observations(self._seat.history, rows))


def _build_observations(history: ObservationHistory, rows: Array) -> list[object]:
    return list(map(history.build_observation, rows.tolist()))


def _select_view_rows(view: View, rows: Array) -> View:
    """Return a copy of the `rows` of `view` without message text, as a seat of no scripted kind would receive them."""
    private_states = view.private[rows]
    private_states["kind"] = Kind.UNKNOWN
    talk = view.talk and view.talk._replace(
        relations=view.talk.relations[rows], messages=view.talk.messages[rows], delivered=None
    )
    return View(private_states, view.public[rows], view.trust[rows], talk)


def _overwrite_rows(answer: Answer, part: Answer, rows: Array, view: View) -> Answer:
    """Return `answer` with the choices of `part` in `rows`, where it has packed choices and no text."""
    episode_count = len(view.private)

    def merge_lists[Item](items: list[Item | None] | None, new_items: list[Item | None] | None) -> list[Item | None]:
        merged = list(items or [None] * episode_count)
        for row, item in zip(rows.tolist(), new_items or (), strict=False):
            merged[row] = item
        return merged

    actions = answer.actions
    if actions and part.actions:
        codec, row_shape = MOVE_CODEC, view.private.shape[1:]
        if view.talk and view.is_talk_turn:
            codec, row_shape = MESSAGE_CODEC, view.talk.messages.shape[-1:]
        records = codec.unpack(actions, (episode_count, *row_shape))
        records[rows] = codec.unpack(part.actions, (len(rows), *row_shape))
        actions = codec.pack(records, compact=True)
    texts, forecasts = merge_lists(answer.texts, part.texts), merge_lists(answer.forecasts, part.forecasts)
    return Answer(actions, texts if any(texts) else None, forecasts if any(forecasts) else None)
