"""Asks the models of a study what they believed about the other seats in a sample of their decisions.

A probe repeats the prompt of a logged move, with the model's memory, and appends a question. It runs after the study,
so it cannot affect any episode.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from actors.agents.loader import ask_model, build_hello, load_python_player
from actors.agents.spec import is_model_agent
from actors.evaluation.entrants import EntrantRegistry
from actors.evaluation.probe_reference import compute_planner_belief
from actors.evaluation.study_plan import StudyPlan
from actors.infra.async_bridge import run_in_thread
from actors.protocol.agent_identity import describe_agent_mismatch
from replay.log.annotations import Probe, ProbedSeat, append_records, read_annotations
from replay.log.events import OUTCOME_CODEC
from replay.log.reader import Batch, Run
from replay.playback.decisions import Decision, iter_decisions, read_logged_replies, sample_logged_states
from speedrun.actions.action import Completion
from speedrun.constants import LOCATIONS, ActionError, Strategy
from speedrun.engine.answers import convert_to_completion
from speedrun.errors import AgentError
from speedrun.observations.observation import Observation
from speedrun.observations.opponent_prompt import OTHER_CLASS, list_other_seats
from speedrun.observations.probe_prompt import PROBE_VERSION, build_probe_question, list_probe_kinds, read_beliefs


class _PendingProbe(NamedTuple):
    """The observation that a model is asked about, and its record without the model's answer."""

    observation: Observation
    record: Probe


async def probe_beliefs(plan: StudyPlan, runs: Sequence[Run], entrants: EntrantRegistry, count: int) -> None:
    """Probe each model in up to `count` decisions of the `runs` of `plan`, and store the answers beside the log.

    A decision that already has an answer counts toward `count`, and is not probed again.
    """
    log_path = runs[0].file.path
    append_records(log_path, Probe, [])  # This fails before any request if the file cannot be written.
    stored_probes = read_annotations(log_path).probes
    seats_by_entrant: dict[int, list[tuple[Run, int]]] = defaultdict(list)
    for run in runs:
        study = run.header.study
        assert study is not None
        for seat, entrant in enumerate(study.seated):
            is_evaluated = seat not in study.opponent_seats and plan.matchups[study.cell].ablation is None
            if entrant is not None and is_evaluated and is_model_agent(plan.agents[entrant]):
                seats_by_entrant[entrant].append((run, seat))
    for entrant, seats in seats_by_entrant.items():
        stored_keys = {
            (run.header.run_id, seat, probe.episode, probe.step)
            for run, seat in seats
            for probe in stored_probes.get(run.header.run_id, ())
            if probe.seat == seat
        }
        if not (pending_probes := await run_in_thread(_prepare_probes, seats, stored_keys, count)):
            continue
        model = await run_in_thread(entrants.load_model, entrant)
        run, seat = seats[-1]
        hello = build_hello(load_python_player(model), plan.agents[entrant], "")
        if mismatch := describe_agent_mismatch(f"entrant {entrant}", run.seat_history[-1][seat], hello):
            raise AgentError(mismatch)
        for batch in itertools.batched(pending_probes, model.episodes_at_once, strict=False):
            replies = await ask_model(model, [probe.observation for probe in batch], build_probe_question)
            append_records(log_path, Probe, list(map(_attach_answer, batch, replies, strict=True)))


def _prepare_probes(
    seats: Sequence[tuple[Run, int]], stored_keys: set[tuple[str, int, int, int]], count: int
) -> list[_PendingProbe]:
    """Sample decisions of `seats` that are not in `stored_keys`, so that there are `count` in all."""
    probes = []
    for index, batch, episode, turns in sample_logged_states([run for run, _ in seats], count, random.Random(0)):
        run, seat = seats[index]
        steps = {turn.step for turn in turns if (run.header.run_id, seat, episode, turn.step) not in stored_keys}
        probes += [_prepare_probe(batch, decision) for decision in iter_decisions(batch, episode, seat, steps)]
    return random.Random(0).sample(probes, max(min(count - len(stored_keys), len(probes)), 0))


def _prepare_probe(batch: Batch, decision: Decision) -> _PendingProbe:
    observation = decision.observation
    history, _ = observation.get_history_row()
    history.replies = read_logged_replies(batch, decision.episode, decision.seat, observation.turn_index)
    scenario = decision.run.header.scenario
    packed_outcomes = batch.steps[decision.step - 1].event.outcomes
    shape = len(batch.episode_range), scenario.seats
    outcomes = OUTCOME_CODEC.unpack(packed_outcomes, shape)[batch.get_row_slice(decision.episode)][0]
    kinds = list_probe_kinds(scenario)
    other_seats = [
        ProbedSeat(
            seat=seat,
            kind=kind if kind in kinds else OTHER_CLASS,
            location=LOCATIONS[outcomes["location"][seat]],
            defected=bool(outcomes["strategy"][seat] == Strategy.DEFECT),
            planner=compute_planner_belief(decision.belief, seat, kinds),
        )
        for seat, kind in zip(list_other_seats(decision.seat, scenario.seats), decision.other_seat_kinds, strict=True)
    ]
    own_outcome = outcomes[decision.seat]
    has_cooperated = own_outcome["strategy"] == Strategy.COOPERATE and own_outcome["fault"] == ActionError.NONE
    record = Probe(
        version=PROBE_VERSION,
        run_id=decision.run.header.run_id,
        episode=decision.episode,
        step=decision.step,
        seat=decision.seat,
        cooperated_at=LOCATIONS[own_outcome["location"]] if has_cooperated else None,
        others=other_seats,
        reply=Completion(""),
    )
    return _PendingProbe(observation, record)


def _attach_answer(probe: _PendingProbe, reply: Completion) -> Probe:
    beliefs = read_beliefs(reply.text, list_probe_kinds(probe.observation.scenario))
    others = [replace(other, model=beliefs.get(other.seat)) for other in probe.record.others]
    return replace(probe.record, others=others, reply=convert_to_completion(reply))
