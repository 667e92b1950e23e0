"""Executes one standalone run, in this process or on a Ray cluster."""

from actors.agents.spec import REMOTE
from actors.config import RunConfig
from actors.infra.async_bridge import run_in_thread
from actors.runtime.run_plan import RunPlan, plan_new_run, plan_resumed_run
from actors.runtime.supervisor import RunSupervisor
from actors.transport.clock_server import open_clock_server
from replay.log.events import RunStarted
from replay.log.writer import LogWriter
from replay.playback.run_summary import Summary
from speedrun.infra.user_code.sources import freeze_sources


async def execute_run(config: RunConfig, plan: RunPlan | None = None) -> Summary:
    """Play a run into `config.log`, and return its summary.

    Args:
        config: The run's options.
        plan: The run to play. By default it is planned from `config`.
    """
    if plan is None and not config.resume:
        plan = plan_new_run(config)  # Invalid options are rejected before the log is opened.
    with LogWriter(config.log) as writer, freeze_sources():
        if plan is None:
            plan = await run_in_thread(plan_resumed_run, config, writer)
        if plan.logged_status == "complete":
            header = plan.header
        elif config.ray is not None:
            from actors.cluster.driver import run_on_cluster

            (header,) = await run_on_cluster([plan], config, writer)
        else:
            header = await _run_locally(config, plan, writer)
    return plan.accumulator.build_summary(header, "complete")


async def _run_locally(config: RunConfig, plan: RunPlan, writer: LogWriter) -> RunStarted:
    remote_seat_names = {seat: f"seat {seat}" for seat, agent in enumerate(plan.agents) if agent == REMOTE}
    resumed_header = plan.header if plan.logged_status else None
    turn_count = plan.header.scenario.turns_per_episode
    with open_clock_server(config, config.transport, turn_count, remote_seat_names, resumed_header) as server:
        return await RunSupervisor(config, plan, server, writer, server.remote_slots).run()
