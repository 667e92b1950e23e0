"""Defines the public functions of `actors`.

Each has an async form and a blocking form. The blocking form also works in a thread that has a running event loop, such
as a notebook's, and its docstring describes the parameters of both.
"""

import functools
import os
from collections.abc import Mapping
from typing import Unpack

import zmq
from msgspec import Struct

from actors.agents.conditions import normalize_agent
from actors.agents.loader import build_hello, check_conditions, load_player
from actors.agents.spec import POOL, REMOTE
from actors.config import (
    DEFAULT_FORK_LOG,
    DEFAULT_WAIT_SECONDS,
    AgentSource,
    Entrants,
    EvaluationOptions,
    ModelOptions,
    RunConfig,
    RunOptions,
    StudyOptions,
    TournamentOptions,
    build_study_config,
)
from actors.errors import JoinError
from actors.evaluation.fork_runner import play_fork
from actors.evaluation.judge import label_texts
from actors.evaluation.study_runner import assess_study, play_study
from actors.infra.async_bridge import run_blocking, run_in_thread
from actors.runner import execute_run
from actors.runtime.seat import SeatActor, warm_up_player
from actors.transport.invites import Invite
from actors.transport.remote_connection import RemoteClockConnection
from replay.counterfactual.forks import Fork, ForkAction
from replay.counterfactual.message_forks import ForkMessage, MessageEdit
from replay.evaluation.assessor import assess
from replay.evaluation.schema import Assessment
from replay.log.events import StudyKind
from replay.log.reader import LogPath
from replay.playback.run_summary import Summary
from replay.stats.intervals import compute_interval, compute_standard_error
from speedrun.errors import AgentError, SpeedRunError
from speedrun.infra.terminal import ProgressCallback
from speedrun.infra.user_code.working_directory import preserve_working_directory
from speedrun.infra.validation import validate_seconds


class Joined(Struct, frozen=True):
    """The result of `join`.

    Attributes:
        seat: The seat number in the invite.
        episodes: The number of episodes whose results the agent received.
        mean_reward: The agent's mean return in those episodes, or None if there were none.
        ci_low: The lower bound of the 95% confidence interval of `mean_reward`, or None if it cannot be estimated.
        ci_high: The upper bound of that interval.
    """

    seat: int
    episodes: int
    mean_reward: float | None
    ci_low: float | None = None
    ci_high: float | None = None


def simulate(agent: AgentSource | None = None, **options: Unpack[RunOptions]) -> Summary:
    """Play a run with `agent` in seat 0, and append it to a log.

    If the run fails or is interrupted, the log keeps every step that was played and records how the run ended. With
    `resume`, the scenario, pool, seed, split and episode count are read from the log.

    Args:
        agent: An `Agent`, a class whose instances are agents, or a string: the name of a built-in agent,
            `file.py:name`, `module:name`, `hf:MODEL`, `vllm:MODEL`, `openai:MODEL@URL`, `file.toml:label` or `remote`.
            It may also be a `Condition`, or a dict with the keys of a table of an agents file. The default is
            "heuristic".
        **options: The keywords below.

    Keyword Args:
        seats: Agents for other seats, by seat number, in the same forms as `agent`. The pool fills the rest.
        pool: The name of the opponent pool. The default is "wild".
        episodes: The number of episodes. The default is 100.
        seed: The seed that determines all random events. By default, a secret 128-bit seed is generated and logged.
        split: "train" (the default), "validation" or "test". One seed generates unrelated episodes in each split.
        scenario: A built-in scenario's name, the path of a TOML file, a mapping of overrides or a `Scenario`. The
            default is "classic".
        log: The log file to append to. The default is "speedrun.db".
        transport: "inproc" (the default), or "ipc" or "tcp" to run each actor in its own process. An agent that is
            passed as a Python object always runs in the calling process.
        batch: The number of episodes that are played concurrently. The default is the smallest number that any agent
            requests.
        deadline: The number of seconds that an agent has for one step of a batch. The default is 120 for a remote
            agent and unlimited for a local one. Built-in agents have no deadline.
        max_missed: The number of consecutive missed deadlines of one seat that stops the run. The default is 3.
        resume: Whether to continue the log's unfinished run instead of starting a new one.
        run: With `resume`, the index or the ID of the run to continue, if several are unfinished.
        allow_code_change: With `resume`, whether to continue although an agent's code was edited.
        ray: The address of a Ray cluster to distribute the episodes over: `HOST:PORT`, `ray://HOST:PORT` or "auto".
        model: The options of language model agents; see `ModelOptions`.
        hosting: How remote agents connect; see `Hosting`.
        progress: A function that is called with the number of steps logged so far and the total number of steps.

    Returns:
        The summary of the complete run, with each seat's mean reward.

    Raises:
        AgentError: An agent cannot be loaded, or raised an exception.
        ModelError: A language model or its server failed.
        AbsenceError: An agent never connected, disconnected permanently or missed `max_missed` deadlines in a row.
        ClusterError: The Ray cluster is unreachable or cannot run the agents.
        SpeedRunError: An option is invalid, or the log cannot be written or resumed. This is also the base class of
            the other errors.
    """
    return run_blocking(functools.partial(simulate_async, agent, **options))


async def simulate_async(agent: AgentSource | None = None, **options: Unpack[RunOptions]) -> Summary:
    """Play a run on the caller's event loop. The parameters, the result and the errors are those of `simulate`."""
    return await execute_run(RunConfig(agent=agent, **options))


def join(
    invite: str | None,
    agent: AgentSource,
    *,
    wait: float = DEFAULT_WAIT_SECONDS,
    model: ModelOptions | None = None,
    share_prompts: bool = False,
) -> Joined:
    """Play a remote seat of a hosted run or study until it ends.

    Args:
        invite: The host's invite URL. If None, it is read from the environment variable `SPEEDRUN_INVITE`.
        agent: The agent, in any form that `simulate` accepts except `remote`.
        wait: The number of seconds to wait for the host to start, or to become reachable again.
        model: The options of a language model agent; see `ModelOptions`.
        share_prompts: Whether the host receives and logs the prompt of each reply.

    Returns:
        The agent's episode count and mean reward.

    Raises:
        JoinError: The invite is invalid, the host is unreachable or rejects the agent, or the run ended early.
        AgentError: The agent cannot be loaded, or raised an exception.
        ModelError: The language model or its server failed.
        SpeedRunError: `wait` is not positive.
    """
    return run_blocking(
        functools.partial(join_async, invite, agent, wait=wait, model=model, share_prompts=share_prompts)
    )


async def join_async(
    invite: str | None,
    agent: AgentSource,
    *,
    wait: float = DEFAULT_WAIT_SECONDS,
    model: ModelOptions | None = None,
    share_prompts: bool = False,
) -> Joined:
    """Play a remote seat on the caller's event loop. The parameters, the result and the errors are those of `join`."""
    validate_seconds("wait", wait)
    parsed_invite = Invite.parse(invite)
    agent = normalize_agent(agent)
    if agent in (POOL, REMOTE):
        raise AgentError(f"{agent!r} is not an agent that can join; name an agent on this machine")
    await run_in_thread(check_conditions, [agent], model or {})
    player = await run_in_thread(load_player, agent, dict(model or {}))
    await warm_up_player(player)
    with (
        preserve_working_directory(),
        zmq.Context() as context,
        RemoteClockConnection(
            context, parsed_invite, build_hello(player, agent, parsed_invite.token), wait
        ) as connection,
    ):
        seat_actor = SeatActor(connection, player, shares_prompts=share_prompts)
        stop = await seat_actor.run()
    if stop.status != "complete":
        reason_text = f": {stop.reason}" if stop.reason else ""
        raise JoinError(f"the run ended early ({stop.status}){reason_text}")
    return _build_join_result(parsed_invite.seat, seat_actor)


def _build_join_result(seat: int, seat_actor: SeatActor) -> Joined:
    episode_count = seat_actor.episode_count
    if not episode_count:
        return Joined(seat, 0, None)
    standard_error = compute_standard_error(seat_actor.total_reward, seat_actor.total_squared_reward, episode_count)
    reward = compute_interval(seat_actor.total_reward / episode_count, standard_error, episode_count)
    return Joined(seat, episode_count, reward.mean, reward.ci_low, reward.ci_high)


def evaluate(agents: Entrants = (), **options: Unpack[EvaluationOptions]) -> Assessment:
    """Play each agent in seat 0 against each pool in the same worlds, and compare the agents.

    Args:
        agents: One agent, a list of agents, a mapping from display names to agents, or the path of an agents file.
            Each agent is in any form that `simulate` accepts. With `resume`, built-in and remote agents may be omitted.
        **options: The keywords below, and these keywords of `simulate`: `seed`, `scenario`, `batch`, `deadline`,
            `max_missed`, `resume`, `run`, `allow_code_change`, `ray`, `model`, `hosting` and `progress`.

    Keyword Args:
        pools: The names of the opponent pools, as a list or separated by commas. The default is every pool.
        seats: Fixed opponents by seat number, which meet every agent in the same worlds and are not evaluated.
        without: The ablations to play in addition, in which the agent lacks its "signals", its game "tokens", its
            "note" or, in a scenario with talk, the "messages" that it receives, its own "speech" or the
            "private-messages" of all seats.
        episodes: The number of episodes per agent and pool. The default is 100.
        split: "test" (the default) or "validation".
        log: The log file to append to. The default is "eval.db".
        token_budget: The maximum number of prompt and completion LLM tokens that all local agents may use together.
            It cannot be combined with `ray`.
        regret: The number of decisions per agent and pool to sample for the regret estimate. 0 skips the estimate.
        persuasion: In a scenario with talk, the number of messages per agent to withhold after the study, to measure
            their effect on models and Python agents. The results are stored beside the log. The default is 0.
        probe: The number of decisions per model in which it is asked, after the study, for the other seats' kinds and
            next moves. True selects 200. The answers are stored beside the log.
        scorers: Functions from an episode's rows to a number, as `replay.assess` takes them.

    Returns:
        The assessment of the study's runs. Its `complete` is False if the token budget stopped the study early.

    Raises:
        SpeedRunError: An option is invalid, the token budget does not cover one episode, or a run failed with one of
            the errors of `simulate`.
    """
    return _run_study("eval", agents, options)


async def evaluate_async(agents: Entrants = (), **options: Unpack[EvaluationOptions]) -> Assessment:
    """Evaluate agents on the caller's event loop. The parameters, the result and the errors are those of `evaluate`."""
    return await _run_study_async("eval", agents, options)


def tournament(agents: Entrants = (), **options: Unpack[TournamentOptions]) -> Assessment:
    """Play agents against one another so that each has every seat equally often, and rate them.

    Args:
        agents: Two or more agents, in any form that `evaluate` accepts. With `resume`, built-in and remote agents may
            be omitted.
        **options: The keywords below, and all other keywords of `evaluate` except `pools` and `seats`. The only value
            of `without` is "private-messages".

    Keyword Args:
        lineups: The maximum number of line-ups, which are assignments of agents to seats. The default is 120.
        episodes: The number of episodes per line-up. The default is 32.
        log: The log file to append to. The default is "tournament.db".

    Returns:
        The assessment of the study's runs. Its `ratings` rank the agents.

    Raises:
        SpeedRunError: An option is invalid, the token budget does not cover one episode, or a run failed with one of
            the errors of `simulate`.
    """
    return _run_study("tournament", agents, options)


async def tournament_async(agents: Entrants = (), **options: Unpack[TournamentOptions]) -> Assessment:
    """Rate agents on the caller's event loop. The parameters, the result and the errors are those of `tournament`."""
    return await _run_study_async("tournament", agents, options)


def _run_study(kind: StudyKind, agents: Entrants, options: StudyOptions) -> Assessment:
    """Play a study, then assess it in the calling thread, so that Ctrl-C interrupts the assessment."""
    config = build_study_config(kind, agents, options)
    study = run_blocking(functools.partial(play_study, kind, config))
    return assess_study(study, config)


async def _run_study_async(kind: StudyKind, agents: Entrants, options: StudyOptions) -> Assessment:
    config = build_study_config(kind, agents, options)
    study = await play_study(kind, config)
    return await run_in_thread(assess_study, study, config)


def fork(
    log: LogPath,
    episode: int,
    step: int,
    action: ForkAction | None = None,
    *,
    message: int | None = None,
    replacement: ForkMessage | None = None,
    seat: int = 0,
    run: int | None = None,
    agents: Mapping[int, AgentSource] | None = None,
    out: str | os.PathLike[str] = DEFAULT_FORK_LOG,
    model: ModelOptions | None = None,
) -> Fork:
    """Replay a logged episode with one action replaced and the same random events, and compare the two outcomes.

    After the replaced action, built-in agents react to it. Other seats keep their logged moves, unless `agents` names
    an agent for them.

    Args:
        log: The log file, or a directory of log files, that contains the episode.
        episode: The episode's index, starting at 0, in the entire log or, if `run` is set, in that run.
        step: The number of the step whose action is replaced, starting at 1.
        action: An `Action`, a mapping or JSON text of its fields, or "best" for the planner's choice.
        message: Instead of `action`, the index of a message that `seat` sent in `step`, from 0. It is withheld, and
            the seats that react do so from the next talk round or the move of that step.
        replacement: With `message`, a `Message`, a mapping or JSON text of its fields, which is sent in its place.
        seat: The seat whose action is replaced.
        run: The index of the run within which `episode` is counted.
        agents: The agents that play after `step`, by seat number. "logged" makes a seat keep its logged moves.
        out: The log file to append the fork to. It must not be part of `log`, unless the episode is itself a fork.
        model: The options of language model agents; see `ModelOptions`.

    Returns:
        The original and the forked trajectory, and the difference between the seat's returns in them.

    Raises:
        AgentError: An agent cannot be loaded, or raised an exception.
        ModelError: A language model or its server failed.
        SpeedRunError: The episode, step or seat does not exist, `action` is invalid, or `out` is part of `log`.
    """
    return run_blocking(
        functools.partial(
            fork_async,
            log,
            episode,
            step,
            action,
            message=message,
            replacement=replacement,
            seat=seat,
            run=run,
            agents=agents,
            out=out,
            model=model,
        )
    )


async def fork_async(
    log: LogPath,
    episode: int,
    step: int,
    action: ForkAction | None = None,
    *,
    message: int | None = None,
    replacement: ForkMessage | None = None,
    seat: int = 0,
    run: int | None = None,
    agents: Mapping[int, AgentSource] | None = None,
    out: str | os.PathLike[str] = DEFAULT_FORK_LOG,
    model: ModelOptions | None = None,
) -> Fork:
    """Play a fork on the caller's event loop. The parameters, the result and the errors are those of `fork`."""
    if (action is None) == (message is None) or (message is None and replacement is not None):
        raise SpeedRunError("a fork needs either action or message, and takes replacement only with message")
    change = MessageEdit(message or 0, replacement) if action is None else action
    config = RunConfig(log=out, model=model or {})
    return await play_fork(log, episode, step, change, seat=seat, run=run, agents=agents or {}, config=config)


def judge(
    log: LogPath, agent: AgentSource, *, model: ModelOptions | None = None, progress: ProgressCallback | None = None
) -> Assessment:
    """Let a language model read the speech acts in the text of a log's messages, and count the lies among them.

    The labels are appended to a file beside each log file, where `assess` finds them. Each distinct text is sent once
    per judge, so repeating a call resumes it.

    Args:
        log: A log file, or a directory of log files.
        agent: The judge: `hf:MODEL`, `vllm:MODEL` or `openai:MODEL@URL`.
        model: Its options, except for `prompt`; see `ModelOptions`.
        progress: A function that is called with the number of labelled texts and the number to label.

    Returns:
        The assessment of the log without regrets. Its `judged` has the model-labelled results.

    Raises:
        ModelError: The model or its server failed.
        SpeedRunError: `agent` is not a language model, or no agent wrote any text in the log.
    """
    run_blocking(functools.partial(label_texts, log, agent, model or {}, progress))
    return assess(log, regret=0)
