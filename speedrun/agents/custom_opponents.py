"""Plays a seat whose pool has custom opponents. In each episode the seat is one of them or a scripted policy."""

import contextlib
import inspect
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from speedrun.actions.action import Action
from speedrun.agents.interface import collect_choices, find_action_method
from speedrun.agents.scripted_answers import sample_answer, sample_moves
from speedrun.config.scenario import Scenario
from speedrun.constants import PLANNER, is_model_name
from speedrun.engine.answers import MOVE_CODEC, Answer
from speedrun.engine.state import Array, View
from speedrun.engine.turns import attach_forecasts, build_turn_answer
from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.user_code.fingerprints import Fingerprint, merge_fingerprints
from speedrun.infra.user_files import split_label_reference
from speedrun.observations.observation import ObservationHistory


def is_code_opponent(name: str) -> bool:
    """Return whether one of `Pool.custom_opponents` is a user's code, and not the planner, a model or a label."""
    return not (name == PLANNER or is_model_name(name) or split_label_reference(name))


def load_opponents(names: Sequence[str], *, isolate_modules: bool = False) -> dict[str, UserCode]:
    """Load and validate custom opponents.

    Args:
        names: References of the form `file.py:name` or `module:name`.
        isolate_modules: Load a new copy of a `module:name`, even if the host program has imported that module.

    Returns:
        The code of each opponent by name, in the order of `names`.

    Raises:
        AgentError: An opponent cannot be loaded, is not an agent, or is async.
    """
    if unsupported_names := [name for name in names if not is_code_opponent(name)]:
        raise AgentError(
            f"the opponent {unsupported_names[0]} can play only in speedrun run and speedrun eval. An environment "
            "takes scripted opponents and users' code."
        )
    code_by_name = {name: UserCode(name, isolate_modules=isolate_modules) for name in names}
    for name, code in code_by_name.items():
        _validate_opponent(name, code.value)
    return code_by_name


def _validate_opponent(name: str, opponent: object) -> None:
    function = find_action_method(opponent, f"opponent {name}").function
    if inspect.isclass(function):
        raise AgentError(f"opponent {name} is a class with neither act nor act_batch; define one of them")
    hooks = [getattr(opponent, name, None) for name in ("talk", "talk_batch", "end_episode")]
    if any(map(inspect.iscoroutinefunction, [function, *hooks])):
        raise AgentError(f"opponent {name} is async, but a pool's opponents must be sync; assign it to a seat instead")


class CustomOpponentSeat:
    """One pool seat in a batch of episodes. `observe` must receive the view of every step, in order.

    Attributes:
        history: The views of the current batch.
    """

    def __init__(self, code_by_name: dict[str, UserCode], names: Sequence[str] = ()) -> None:
        """Instantiate the result of `load_opponents`. `names` is `Pool.custom_opponents`, if that differs from it."""
        self._names = list(names or code_by_name)
        self._code_by_name = code_by_name
        self._opponents: dict[str, Any] = {}
        for name, code in code_by_name.items():
            with wrap_agent_errors(name):
                self._opponents[name] = code.instantiate()

    @property
    def code_fingerprint(self) -> Fingerprint:
        """The merged fingerprint of the opponents, which the log records in this seat's details."""
        return merge_fingerprints(code.fingerprint for code in self._code_by_name.values())

    def observe(self, view: View, scenario: Scenario, first_episode: int) -> None:
        """Record the view of the next step. A view of step 1 starts a new batch."""
        if view.is_first:
            self.history = ObservationHistory(scenario, first_episode)
            kinds = view.private["kind"]  # The custom opponent at `index` has the kind `~index`.
            self._rows_by_name: dict[str, list[int]] = {
                name: np.flatnonzero(kinds == ~self._names.index(name)).tolist() for name in self._opponents
            }
        self.history.append_view(view)

    def compute_answer(self, parameters_array: Array, view: View) -> Answer:
        """Return this seat's choices in every episode for `view`, which must be the last one observed.

        Raises:
            AgentError: A custom opponent raised an exception, or returned something that is not a choice.
        """
        if view.is_talk_turn:  # A custom opponent's kind is silent in the scripted answer.
            turns = self._collect_custom_choices([None] * len(view.private), is_talking=True)
            with wrap_agent_errors(" or ".join(self._opponents)):
                return replace(sample_answer(parameters_array, view), texts=build_turn_answer(turns).texts)
        scripted_moves = sample_moves(parameters_array, view)
        scripted_fields = MOVE_CODEC.as_int64_view(scripted_moves)[:, : len(MOVE_CODEC.field_names)]
        choices = self._collect_custom_choices([Action.from_fields(*fields) for fields in scripted_fields.tolist()])
        with wrap_agent_errors(" or ".join(self._opponents)):
            answer = Answer.from_choices(choices)
            return attach_forecasts(answer, choices) if view.talk else answer

    def _collect_custom_choices(self, choices: list[Any], *, is_talking: bool = False) -> list[Any]:
        """Overwrite the entry of each episode that a custom opponent plays, and return `choices`."""
        for name, rows in self._rows_by_name.items():
            with self._enter_opponent(name):
                observations = list(map(self.history.build_observation, rows))
                custom_choices = collect_choices(self._opponents[name], observations, is_talking=is_talking)
                for row, choice in zip(rows, custom_choices, strict=True):
                    choices[row] = choice
        return choices

    def end_episodes(self) -> None:
        """Pass the final observation of each episode to the `end_episode` method of its opponent, if it has one."""
        for name, opponent in self._opponents.items():
            with self._enter_opponent(name):
                if hasattr(opponent, "end_episode"):
                    for row in self._rows_by_name[name]:
                        opponent.end_episode(self.history.build_observation(row))

    @contextlib.contextmanager
    def _enter_opponent(self, name: str) -> Iterator[None]:
        """Run the block with the opponent's working directory and modules, and attribute its errors to the opponent."""
        code = self._code_by_name[name]
        with wrap_agent_errors(name), code.working_directory.enter(), code.activate():
            yield

    def __getstate__(self) -> dict[str, Any]:
        """Pickle each instance of a class within its own modules. `UserCode` copies a function or an object itself."""
        pickled_instances = {}
        for name, code in self._code_by_name.items():
            if inspect.isclass(code.value):
                try:
                    pickled_instances[name] = code.dump_object(self._opponents[name])
                except (TypeError, AttributeError, pickle.PicklingError) as error:
                    raise AgentError(f"opponent {name} cannot be copied or pickled: {error}") from error
        return vars(self) | {"_opponents": pickled_instances}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        pickled_instances = state["_opponents"]
        self._opponents = {
            name: code.load_object(pickled_instances[name]) if inspect.isclass(code.value) else code.value
            for name, code in self._code_by_name.items()
        }
