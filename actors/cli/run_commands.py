"""Defines the commands `run`, `host`, `join` and `play`."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors import api
from actors.agents.conditions import normalize_agent
from actors.agents.spec import REMOTE
from actors.cli.agent_selection import AgentSelection, AgentsFileFlag
from actors.cli.flags import (
    AGENT_FORMS_HELP,
    HostFlags,
    JsonFlag,
    PoolFlag,
    RunFlags,
    ScenarioFlag,
    VerboseFlag,
)
from actors.cli.model_flags import ModelFlags, build_model_options
from actors.config import DEFAULT_HUMAN_EPISODES, DEFAULT_LOG, DEFAULT_WAIT_SECONDS, AgentSource, Hosting, RunOptions
from actors.errors import PlayerQuitError
from actors.infra.diagnostics import configure_diagnostics
from actors.transport.invites import INVITE_VARIABLE
from actors.transport.listener import RemoteListener
from replay.stats.intervals import Interval, format_interval
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import print_result, progress_bar, redirect_stdout_to_stderr


def run(
    *,
    flags: RunFlags | None = None,
    model: ModelFlags | None = None,
    json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Play episodes with an agent in seat 0, append them to a log, and print each seat's mean reward."""
    configure_diagnostics(logging.DEBUG if verbose else logging.WARNING)
    flags = flags or RunFlags()
    _simulate_and_print(*flags.build_arguments(), model, hosting=None, as_json=json)


def host(
    *,
    host: HostFlags | None = None,
    invites_only: Annotated[
        bool,
        Parameter(
            help="Print the invites and exit, so that agents can start before the host. This needs --secret-file and "
            "a fixed port in --bind."
        ),
    ] = False,
    keep_secrets: Annotated[
        bool, Parameter(help="Do not reveal the seats' kinds and motives to remote agents after the run.")
    ] = Hosting.keep_secrets,
    flags: RunFlags | None = None,
    model: ModelFlags | None = None,
    json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Host a run that remote agents join.

    The command first prints one invite for each --seat N=remote. If no seat is remote, seat 0 becomes remote.
    """
    configure_diagnostics(logging.DEBUG if verbose else logging.INFO)
    flags = flags or RunFlags()
    agent, options = flags.build_arguments()
    if not _list_remote_seats(agent, options) and not flags.resume:
        if agent or 0 in options["seats"]:
            raise SpeedRunError("no seat is remote: add one, as in --seat 1=remote")
        agent = REMOTE
    hosting = dataclasses.replace((host or HostFlags()).build_hosting(), keep_secrets=keep_secrets)
    if invites_only:
        _print_invites(hosting, _list_remote_seats(agent, options))
    else:
        _simulate_and_print(agent, options, model, hosting=hosting, as_json=json)


def join(
    invite: Annotated[
        str | None,
        Parameter(
            help=f"The invite URL that the host printed. If it is omitted, it is read from {INVITE_VARIABLE}, which "
            "hides it from other users of this machine."
        ),
    ] = None,
    /,
    *,
    agent: Annotated[str | None, Parameter(help=f"The agent that plays the seat: {AGENT_FORMS_HELP}.")] = None,
    agents: AgentsFileFlag = None,
    share_prompts: Annotated[bool, Parameter(help="Send the prompt of each reply to the host, which logs it.")] = False,
    wait: Annotated[
        float, Parameter(help="The number of seconds to wait for the host to start, or to become reachable again.")
    ] = DEFAULT_WAIT_SECONDS,
    model: ModelFlags | None = None,
    json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Play a remote seat of a hosted run, and print the agent's mean reward."""
    configure_diagnostics(logging.DEBUG if verbose else logging.INFO)
    with redirect_stdout_to_stderr():
        selected_agent = AgentSelection(agents).require_agent(agent)
        result = api.join(
            invite, selected_agent, wait=wait, model=build_model_options(model), share_prompts=share_prompts
        )
    line = f"seat {result.seat}: {result.episodes:,} episodes"
    if result.mean_reward is not None:
        reward = Interval(result.mean_reward, result.ci_low, result.ci_high)
        line += f", mean reward {format_interval(reward, with_label=True)}"
    print_result(result, [line], json)


def play(
    invite: Annotated[
        str | None,
        Parameter(
            help="The invite URL of a hosted run to join. If the command has no arguments, it is read from "
            f"{INVITE_VARIABLE}, if that is set."
        ),
    ] = None,
    /,
    *,
    seat: Annotated[
        list[str] | None,
        Parameter(
            help="Put an agent in seat N instead of an opponent from the pool, written N=AGENT. Repeat the flag for "
            "each seat."
        ),
    ] = None,
    agents: AgentsFileFlag = None,
    pool: PoolFlag = None,
    episodes: Annotated[
        int | None, Parameter(help=f"The number of episodes to play. The default is {DEFAULT_HUMAN_EPISODES}.")
    ] = None,
    seed: Annotated[int | None, Parameter(help="The seed of the random events, for a reproducible run.")] = None,
    scenario: ScenarioFlag = None,
    log: Annotated[Path | None, Parameter(help=f"The log file to append to. The default is {DEFAULT_LOG}.")] = None,
    resume: Annotated[bool, Parameter(help="Continue the run that you quit instead of starting a new one.")] = False,
    run: Annotated[
        str | None,
        Parameter(help="With --resume, the index or the ID of the run to continue, if several are unfinished."),
    ] = None,
    allow_code_change: Annotated[
        bool, Parameter(help="With --resume, continue although an agent's code was edited.")
    ] = False,
    model: ModelFlags | None = None,
) -> None:
    """Play the game yourself in the terminal, in seat 0 of a local run or in a remote seat of a hosted run."""
    from actors.agents.human import HumanAgent

    configure_diagnostics(logging.WARNING)
    has_local_flags = resume or any(
        value is not None for value in (seat, agents, pool, episodes, seed, scenario, log, run)
    )
    if invite and has_local_flags:
        raise SpeedRunError("with an invite, the host chooses the run's settings; omit the other options")
    if episodes is None and not resume:
        episodes = DEFAULT_HUMAN_EPISODES
    with contextlib.suppress(PlayerQuitError):
        if invite or (not has_local_flags and os.environ.get(INVITE_VARIABLE)):
            configure_diagnostics(logging.INFO)
            api.join(invite, HumanAgent())
        else:
            api.simulate(
                HumanAgent(),
                seats=AgentSelection(agents, seat).seats,
                pool=pool,
                episodes=episodes,
                seed=seed,
                scenario=scenario,
                log=log or DEFAULT_LOG,
                resume=resume,
                run=run,
                allow_code_change=allow_code_change,
                model=build_model_options(model),
            )


def _simulate_and_print(
    agent: AgentSource | None,
    options: RunOptions,
    model_flags: ModelFlags | None,
    *,
    hosting: Hosting | None,
    as_json: bool,
) -> None:
    """Play a run and print its summary. If `hosting` is None, a remote seat is an error."""
    with redirect_stdout_to_stderr() as stdout, progress_bar("steps") as progress:

        def print_invite(invite: str) -> None:
            if hosting is None:
                raise SpeedRunError("this run has a remote seat; start or resume it with speedrun host")
            print(invite, file=stdout)

        options["hosting"] = dataclasses.replace(hosting or Hosting(), on_invite=print_invite)
        options["model"] = build_model_options(model_flags)
        options["progress"] = progress
        summary = api.simulate(agent, **options)
    print_result(summary, [*summary.lines(), f"logged in {options['log']}"], as_json)


def _list_remote_seats(agent: AgentSource | None, options: RunOptions) -> list[int]:
    agents_by_seat = {0: agent, **options["seats"]}
    return sorted(
        seat for seat, seat_agent in agents_by_seat.items() if seat_agent and normalize_agent(seat_agent) == REMOTE
    )


def _print_invites(hosting: Hosting, remote_seats: list[int]) -> None:
    listener = RemoteListener(hosting, None)
    if not (hosting.secret_file and listener.port):
        raise SpeedRunError("--invites-only needs --secret-file, and a port in --bind")
    print(*map(listener.create_invite, remote_seats), sep="\n")
