"""Defines the commands `exploit` and `bench`."""

import logging
import sys
from pathlib import Path

from actors.cli.agent_selection import AgentSelection
from actors.cli.flags import ScenarioFlag
from actors.cli.model_flags import ModelFlags, build_model_options
from actors.experiments import benchmark, exploitability
from actors.experiments.matches import EXPLOITER_POOL
from actors.infra.diagnostics import configure_diagnostics
from replay.report.table import ReportTable, format_number
from replay.report.table_format import format_text_tables
from replay.report.tables import format_optional_interval
from replay.stats.intervals import INTERVAL_LABEL, format_interval
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import print_result, progress_bar, redirect_stdout_to_stderr
from speedrun.suite.parts import LATEST_SUITE


def exploit(
    *,
    agent: str | None = None,
    agents: Path | None = None,
    out: Path = Path(exploitability.DEFAULT_EXPLOIT_DIRECTORY),
    scenario: ScenarioFlag = None,
    pool: str | None = None,
    method: exploitability.ExploitMethod = "auto",
    query_budget: int | None = None,
    seed: int | None = None,
    model: ModelFlags | None = None,
    json: bool = False,
) -> None:
    """Search for the opponents that do best against an agent, and measure what they take from it in new worlds.

    Args:
        agent: The agent to exploit.
        agents: An agents file whose only table is the agent, or whose label --agent names.
        out: A new directory, which receives the exploiter as scenario.toml, the result and the log.
        scenario: The variant of the game.
        pool: The pool with which the exploiter is compared. The default is wild.
        method: Pass parameters to search the scripted kinds and their parameters, or learned to train a policy. The
            default selects the first for a language model or the planner.
        query_budget: The maximum number of the agent's decisions, which are requests for a model. The default is 10,000
            for parameters and 150,000 for learned.
        seed: The seed of the worlds and of the search.
        model: The flags of language model agents.
        json: Print the result as one JSON object.
    """
    configure_diagnostics(logging.WARNING)
    with redirect_stdout_to_stderr(), progress_bar("episodes") as progress:
        result = exploitability.exploit(
            AgentSelection(agents).require_agent(agent),
            out=out,
            scenario=scenario,
            pool=pool,
            method=method,
            query_budget=query_budget,
            seed=seed,
            model=build_model_options(model),
            progress=progress,
        )
    table = ReportTable(
        key="exploitability",
        title=f"Exploitability of {result.agent}",
        note=(
            f"The mean reward per episode in {result.episodes:,} worlds that the search did not play, after "
            f"{result.queries:,} decisions of the agent. A better exploiter may exist, so the result is a lower bound. "
            f"± gives the {INTERVAL_LABEL}."
        ),
        text_column_count=1,
        header=["measure", "reward"],
        rows=[
            [f"the agent against {result.reference_pool}", format_interval(result.reference_reward)],
            ["the agent against the exploiter", format_interval(result.exploited_reward)],
            ["the agent's loss", format_interval(result.loss, "+.2f")],
            ["each exploiting seat", format_interval(result.exploiter_reward)],
            ["its gain over playing with hermit", format_interval(result.gain, "+.2f")],
        ],
    )
    usage_line = f"Play or train against it with --scenario {result.scenario} and the pool {EXPLOITER_POOL}."
    print_result(result, [*format_text_tables([table]), "", usage_line], json)


def bench(
    *,
    agent: str | None = None,
    agents: Path | None = None,
    out: Path = Path(benchmark.DEFAULT_BENCH_RESULT),
    log: Path = Path(benchmark.DEFAULT_BENCH_LOG),
    suite: int = LATEST_SUITE,
    resume: bool = False,
    check: Path | None = None,
    model: ModelFlags | None = None,
    json: bool = False,
) -> None:
    """Play a frozen suite against the held-out opponents of every scenario, and write one result file.

    Args:
        agent: The agent to score.
        agents: An agents file whose only table is the agent, or whose label --agent names.
        out: The result file to write.
        log: The log of the suite.
        suite: The version of the suite.
        resume: Continue the suite in --log.
        check: Play nothing, but check this result file against --log by replay.
        model: The flags of language model agents.
        json: Print the result as one JSON object.
    """
    configure_diagnostics(logging.WARNING)
    if check:
        if agent or agents or resume or build_model_options(model):
            raise SpeedRunError("--check plays nothing, so it takes only --log and --json")
        result = benchmark.check_bench(check, log)
        last_line = f"ok: the replay of {log} gives {check}"
    else:
        with redirect_stdout_to_stderr(), progress_bar("steps") as progress:
            result = benchmark.bench(
                AgentSelection(agents).require_agent(agent),
                out=out,
                log=log,
                suite=suite,
                resume=resume,
                model=build_model_options(model),
                on_start=lambda count: print(f"suite {suite}: {count:,} requests to make", file=sys.stderr),
                progress=progress,
            )
        last_line = f"wrote {out}, which speedrun bench --check compares with {log}"
    table = ReportTable(
        key="bench",
        title=f"Suite {result.suite}: {result.agent} scores {format_interval(result.score, '.3f')}",
        note=f"A score is the mean reward per step against held-out opponents. ± gives the {INTERVAL_LABEL}.",
        text_column_count=1,
        header=["scenario", "score", "reward per episode", "vs best baseline", "unplayable", "cost"],
        rows=[
            [
                row.scenario,
                format_number(row.score, ".3f"),
                format_interval(row.reward),
                format_optional_interval(row.vs_best_baseline, "+.2f"),
                format_number(row.unplayable_rate, ".1%"),
                format_number(row.cost, ".4f"),
            ]
            for row in result.scenarios
        ],
    )
    print_result(result, [*format_text_tables([table]), "", last_line], json)
