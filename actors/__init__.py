"""Plays runs, evaluations, tournaments and forks.

The clock, the dealer and the seats of a run are async actors that exchange messages over ZeroMQ.
"""

from actors.agents.conditions import load_agents
from actors.api import (
    Joined,
    evaluate,
    evaluate_async,
    fork,
    fork_async,
    join,
    join_async,
    judge,
    simulate,
    simulate_async,
    tournament,
    tournament_async,
)
from actors.chat_model import ChatModel
from actors.config import Condition, EvaluationOptions, Hosting, ModelOptions, RunOptions, TournamentOptions
from actors.errors import AbsenceError, ClusterError, JoinError, ModelError
from actors.experiments.benchmark import BenchResult, bench, check_bench
from actors.experiments.exploitability import Exploitability, exploit
from actors.infra.provider_wait import waiting_for_provider
from speedrun.errors import AgentError

__all__ = [
    "AbsenceError",
    "AgentError",
    "BenchResult",
    "ChatModel",
    "ClusterError",
    "Condition",
    "EvaluationOptions",
    "Exploitability",
    "Hosting",
    "JoinError",
    "Joined",
    "ModelError",
    "ModelOptions",
    "RunOptions",
    "TournamentOptions",
    "bench",
    "check_bench",
    "evaluate",
    "evaluate_async",
    "exploit",
    "fork",
    "fork_async",
    "join",
    "join_async",
    "judge",
    "load_agents",
    "simulate",
    "simulate_async",
    "tournament",
    "tournament_async",
    "waiting_for_provider",
]
