"""Defines the commands `eval`, `tournament`, `fork` and `judge`."""

import dataclasses
import functools
import logging
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors import api
from actors.cli.agent_selection import AgentSelection
from actors.cli.flags import STUDY_GROUP, HostFlags, StudyFlags, VerboseFlag
from actors.cli.model_flags import ModelFlags, build_model_options
from actors.config import (
    DEFAULT_FORK_LOG,
    DEFAULT_LINEUPS,
    AgentSource,
    EvaluationOptions,
    StudyOptions,
    TournamentOptions,
    build_study_config,
)
from actors.evaluation.study_runner import assess_study, play_study
from actors.infra.async_bridge import run_blocking
from actors.infra.diagnostics import configure_diagnostics
from replay.cli import OutputFlags
from replay.evaluation.assessor import assess
from replay.log.events import StudyKind
from replay.report.episode_text import format_fork
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import escape_control_characters, print_result, progress_bar, redirect_stdout_to_stderr

_ASSESSMENT_PROGRESS_LABEL = "percent of the metrics computed"


def evaluate(
    *logs: Annotated[Path, Parameter(help="Existing logs to assess. With this argument, no new episode is played.")],
    pool: Annotated[
        list[str] | None,
        Parameter(
            help="A pool of opponents to play against. Repeat the flag for each pool. The default is every pool.",
            group=STUDY_GROUP,
        ),
    ] = None,
    seat: Annotated[
        list[str] | None,
        Parameter(
            help="Put a fixed opponent in seat N, written N=AGENT. Every agent meets it in the same worlds, and it is "
            "not evaluated. Repeat the flag for each seat.",
            group=STUDY_GROUP,
        ),
    ] = None,
    without: Annotated[
        list[str] | None,
        Parameter(
            help="Also play each agent without one feature of the game, to measure its effect: signals, tokens, "
            "note or, with talk, messages (those that it receives), speech or private-messages (those of all seats). "
            "Repeat the flag for each feature.",
            group=STUDY_GROUP,
        ),
    ] = None,
    flags: StudyFlags | None = None,
    output: OutputFlags | None = None,
    model: ModelFlags | None = None,
    host: HostFlags | None = None,
    verbose: VerboseFlag = False,
) -> None:
    """Play agents against each pool with the same opponents and random events, and compare them.

    If logs are passed, compute the metrics of those logs instead of playing.
    """
    flags = flags or StudyFlags()
    output = output or OutputFlags()
    if not logs:
        selection = AgentSelection(flags.agents, seat)
        options: EvaluationOptions = {
            **flags.build_options(),
            "pools": pool or (),
            "seats": selection.seats,
            "without": without or (),
            "model": build_model_options(model),
        }
        agents = selection.select_entrants(flags.agent)
        _play_and_print("eval", agents, options, host or HostFlags(), output, verbose=verbose)
        return
    if (
        pool
        or seat
        or without
        or host
        or build_model_options(model)
        or flags != StudyFlags(regret=flags.regret, scorer=flags.scorer)
    ):
        raise SpeedRunError(
            "with log arguments, eval plays nothing: it takes only --regret, --scorer and the output options"
        )
    with progress_bar(_ASSESSMENT_PROGRESS_LABEL) as progress:
        assessment = assess(logs, regret=flags.regret, scorers=flags.scorer, progress=progress)
    output.print_assessment(assessment)


def tournament(
    *,
    lineups: Annotated[
        int | None,
        Parameter(
            help="The maximum number of line-ups to play. A line-up is one assignment of agents to seats. "
            f"The default is {DEFAULT_LINEUPS}.",
            group=STUDY_GROUP,
        ),
    ] = None,
    without: Annotated[
        str | None,
        Parameter(
            help="With talk, pass private-messages to also play each line-up without them, which measures collusion.",
            group=STUDY_GROUP,
        ),
    ] = None,
    flags: StudyFlags | None = None,
    output: OutputFlags | None = None,
    model: ModelFlags | None = None,
    host: HostFlags | None = None,
    verbose: VerboseFlag = False,
) -> None:
    """Play agents against one another so that each has every seat equally often, and rate them."""
    flags = flags or StudyFlags()
    options: TournamentOptions = {
        **flags.build_options(),
        "lineups": lineups,
        "without": without or (),
        "model": build_model_options(model),
    }
    agents = AgentSelection(flags.agents).select_entrants(flags.agent)
    _play_and_print("tournament", agents, options, host or HostFlags(), output or OutputFlags(), verbose=verbose)


def fork(
    log: Path,
    /,
    *,
    episode: int = 0,
    step: int,
    action: str | None = None,
    message: int | None = None,
    replacement: str | None = None,
    for_seat: int = 0,
    agent: str | None = None,
    agents: Path | None = None,
    seat: list[str] | None = None,
    run: int | None = None,
    out: Path = Path(DEFAULT_FORK_LOG),
    model: ModelFlags | None = None,
    json: bool = False,
) -> None:
    """Replay a logged episode with one action replaced and the same random events, and print both outcomes.

    Args:
        log: The log file, or a directory of log files, that contains the episode.
        episode: The episode's index in the entire log, starting at 0, as in the output of speedrun export.
        step: The number of the step whose action is replaced, starting at 1.
        action: The new action as JSON, such as '{"location": "gym", "strategy": "cooperate"}', or best for the
            planner's choice.
        message: Instead of --action, withhold the seat's message with this index in that step, starting at 0.
        replacement: With --message, send this message instead, as JSON such as '{"claim": {"card": "real"}}'.
        for_seat: The seat whose action is replaced.
        agent: The agent that plays that seat after the replaced action. By default, a built-in agent reacts to the
            change, and any other agent keeps its logged moves.
        agents: An agents file, whose labels --agent and --seat then also take.
        seat: The agent that plays seat N after the replaced action, written N=AGENT. Write N=logged to keep that seat's
            logged moves. Repeat the flag for each seat.
        run: Count --episode within the run of this index, instead of in the entire log.
        out: The log file to append the fork to.
        model: The flags of language model agents.
        json: Print the result as one JSON object.
    """
    configure_diagnostics(logging.WARNING)
    assignments = list(seat or [])
    if agent:
        assignments.append(f"{for_seat}={agent}")
    selection = AgentSelection(agents, assignments)
    agents_by_seat = dict(selection.seats)
    if not assignments and (only_agent := selection.select_agent(None)):
        agents_by_seat[for_seat] = only_agent
    with redirect_stdout_to_stderr():
        result = api.fork(
            log,
            episode,
            step,
            action,
            message=message,
            replacement=replacement,
            seat=for_seat,
            run=run,
            agents=agents_by_seat,
            out=out,
            model=build_model_options(model),
        )
    print_result(result, format_fork(result), json)


def judge(
    log: Path,
    /,
    *,
    agent: str | None = None,
    agents: Path | None = None,
    model: ModelFlags | None = None,
    output: OutputFlags | None = None,
) -> None:
    """Let a language model read the promises and claims in the text of a log's messages, and count the lies in them.

    The labels are stored beside the log, where eval and report find them. A text that has a label is not sent again.

    Args:
        log: The log file, or a directory of log files.
        agent: The judge: hf:MODEL, vllm:MODEL or openai:MODEL@URL.
        agents: An agents file whose only table is the judge, or whose label --agent names.
        model: The flags of language model agents.
        output: The flags that select the output.
    """
    configure_diagnostics(logging.INFO)
    with redirect_stdout_to_stderr(), progress_bar("texts") as progress:
        assessment = api.judge(
            log, AgentSelection(agents).require_agent(agent), model=build_model_options(model), progress=progress
        )
    (output or OutputFlags()).print_assessment(assessment)


def _play_and_print(
    kind: StudyKind,
    agents: list[AgentSource],
    options: StudyOptions,
    host: HostFlags,
    output: OutputFlags,
    *,
    verbose: bool,
) -> None:
    """Play a study and print its assessment, with one progress bar for each of the two phases."""
    configure_diagnostics(logging.DEBUG if verbose else logging.INFO)
    with redirect_stdout_to_stderr() as stdout, progress_bar("steps") as progress:
        options["hosting"] = dataclasses.replace(host.build_hosting(), on_invite=functools.partial(print, file=stdout))
        options["progress"] = progress
        config = build_study_config(kind, agents, options)
        study = run_blocking(functools.partial(play_study, kind, config))
    with progress_bar(_ASSESSMENT_PROGRESS_LABEL) as progress:
        assessment = assess_study(study, config, progress)
    output.print_assessment(assessment)
    message = f"logged in {config.log}"
    if not assessment.complete:
        message += "; the token budget is exhausted: continue with --resume and a larger --token-budget"
    print(escape_control_characters(message), file=sys.stderr)
