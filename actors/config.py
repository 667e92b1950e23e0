"""Defines the options of runs and studies, with every default value.

Each option set has two forms with the same keys. The `TypedDict` types the keywords of a public function, and the
frozen dataclass holds them after validation. The docstrings of the functions in `actors.api` describe each option.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any, Final, Literal, TypedDict, get_args

from actors.infra.numpy_scalars import convert_numpy_scalars
from replay.evaluation.external.scorers import Scorers
from replay.evaluation.schema import DEFAULT_REGRET_DECISIONS
from replay.log.events import StudyKind
from speedrun.agents.interface import Agent
from speedrun.config.scenario_loader import ScenarioSource
from speedrun.constants import MAX_SEED, Split, validate_split
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import ProgressCallback
from speedrun.infra.validation import require_extra, validate_integer, validate_seconds
from speedrun.observations.memory import MemoryMode
from speedrun.observations.observation import Observation


@dataclass(frozen=True)
class Condition:
    """An agent with a label and its own model options. `load_agents` returns one for each table of an agents file.

    Attributes:
        label: The agent's name in the log, and so in every table, chart and export.
        agent: An agent string, an agent or a class.
        options: The keys of `ModelOptions` that take precedence over the run's.
        origin: The file and the table that define it, for error messages.
    """

    label: str
    agent: Any = field(hash=False)
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    origin: str = field(default="", compare=False)


def get_source(agent: object) -> Any:
    """Return the agent inside a `Condition`, and any other `agent` unchanged."""
    return agent.agent if isinstance(agent, Condition) else agent


# An agent as a user specifies it: a string such as `file.py:name`, an agent, a class to instantiate, a condition, or a
# dict with the keys of a table of an agents file.
type AgentSource = str | Agent | type[Agent] | Condition | dict[str, Any]
Transport = Literal["inproc", "ipc", "tcp"]
type Entrants = AgentSource | os.PathLike[str] | Sequence[AgentSource] | Mapping[str, AgentSource]

DEFAULT_AGENT = "heuristic"
DEFAULT_LOG = "speedrun.db"
DEFAULT_FORK_LOG = "forks.db"
DEFAULT_STUDY_LOGS: Mapping[StudyKind, str] = {"eval": "eval.db", "tournament": "tournament.db"}
DEFAULT_RUN_EPISODES = 100
DEFAULT_HUMAN_EPISODES = 1
DEFAULT_STUDY_EPISODES: Mapping[StudyKind, int] = {"eval": 100, "tournament": 32}
DEFAULT_RUN_SPLIT: Final = "train"
DEFAULT_STUDY_SPLIT: Final = "test"
DEFAULT_LINEUPS = 120
DEFAULT_PROBE_DECISIONS = 200
DEFAULT_REMOTE_DEADLINE_SECONDS = 120.0
DEFAULT_WAIT_SECONDS = 600.0
MAX_EPISODES = 10**12
MAX_LINEUPS = 10_000


class ModelOptions(TypedDict, total=False):
    """The `model={...}` keyword: options of every `hf:`, `vllm:` and `openai:` agent in a run.

    Attributes:
        temperature: The sampling temperature, from 0 to 100. The default, 0, decodes greedily.
        top_p: The probability mass of the most probable LLM tokens that sampling keeps. The default keeps all.
        reasoning_effort: For `openai:`, the request field of this name, such as "low". It excludes `thinking`.
        extra_body: For `openai:`, further fields of each request, which replace any that SpeedRun would send.
        memory: What the model remembers of its episode: "none" (the default), "history", "conversation" or
            "scratchpad".
        memory_steps: The maximum number of earlier steps in "history" (20) or "conversation" (all).
        prices: The price of a million LLM tokens, under the keys `input`, `output` and optionally `cached_input`.
        max_tokens: The maximum number of LLM tokens in a reply. The default is 256, or 4,096 with `thinking`, or
            16,384 for an `openai:` model that reasons.
        thinking: Whether the model reasons before it answers. By default, `hf:` and `vllm:` reason only if their
            adapter was trained to, and an `openai:` server keeps its own default.
        prompt: "full", "brief", "dialogue", "forecast", a function from an observation to text or chat messages, or
            the name of such a function as `file.py:name` or `module:name`. The default is the adapter's training
            prompt, or "full".
        guess: Whether the predictions of an adapter's opponent head are appended to the prompt. The default is True.
        concurrency: The maximum number of requests in flight for `openai:` (16), or of sequences per batch for `hf:`
            (32 on a CPU, 128 on a GPU) and `vllm:` (512).
        api_key_env: For `openai:`, maps a host to the name of the environment variable that holds its API key.
        engine: For `vllm:` only, further keyword arguments of `vllm.LLM`, such as `gpu_memory_utilization`.
    """

    temperature: float
    top_p: float | None
    reasoning_effort: str | None
    extra_body: dict[str, Any]
    memory: MemoryMode
    memory_steps: int | None
    prices: dict[str, float] | None
    max_tokens: int | None
    thinking: bool | None
    prompt: str | Callable[[Observation], object] | None
    guess: bool
    concurrency: int | None
    api_key_env: dict[str, str]
    engine: dict[str, object] | None


def _print_invite(invite: str) -> None:
    print(invite, flush=True)


@dataclass(frozen=True, kw_only=True)
class Hosting:
    """The `hosting=` keyword: how remote agents connect to a run or a study.

    Attributes:
        bind: The TCP address to listen on. The port `*` selects any free port.
        advertise: The `HOST` or `HOST:PORT` to write in the invites, if agents connect through a tunnel or by a name
            that differs from `bind`.
        secret_file: A file that stores the host's secret, so that every run has the same invites. It is created if it
            does not exist.
        plain: Whether to disable encryption, for a ZeroMQ binding without CURVE. Anyone on the network path can then
            take a seat.
        wait: The number of seconds to wait for an agent to connect or reconnect, or for its model provider to recover.
        keep_secrets: Whether to withhold the debrief, which reveals each seat's kind and motives, from remote agents.
        on_invite: A function that is called with each invite URL. The default prints it.
    """

    bind: str = "tcp://127.0.0.1:*"
    advertise: str | None = None
    secret_file: str | os.PathLike[str] | None = None
    plain: bool = False
    wait: float = DEFAULT_WAIT_SECONDS
    keep_secrets: bool = False
    on_invite: Callable[[str], object] = _print_invite

    def __post_init__(self) -> None:
        validate_seconds("wait", self.wait)
        if self.secret_file is not None:
            object.__setattr__(self, "secret_file", Path(self.secret_file).expanduser().absolute())


class ExecutionOptions(TypedDict, total=False):
    """The keywords that `simulate`, `evaluate` and `tournament` share. `simulate` describes them."""

    episodes: int | None
    seed: int | None
    split: Split | None
    scenario: ScenarioSource | None
    log: str | os.PathLike[str]
    batch: int | None
    deadline: float | None
    max_missed: int
    resume: bool
    run: int | str | None
    allow_code_change: bool
    ray: str | None
    model: ModelOptions
    hosting: Hosting
    progress: ProgressCallback | None


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """Validated `ExecutionOptions`. None selects the default or, when resuming, the logged value."""

    episodes: int | None = None
    seed: int | None = None
    split: Split | None = None
    scenario: ScenarioSource | None = None
    log: str | os.PathLike[str] = DEFAULT_LOG
    batch: int | None = None
    deadline: float | None = None
    max_missed: int = 3
    resume: bool = False
    run: int | str | None = None
    allow_code_change: bool = False
    ray: str | None = None
    model: Mapping[str, object] = field(default_factory=dict)
    hosting: Hosting = field(default_factory=Hosting)
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        _validate_type("log", self.log, str | os.PathLike, "a path")
        _validate_type("model", self.model, Mapping, "a dict of model options (select a model with agent='hf:MODEL')")
        if self.progress is not None and not callable(self.progress):
            raise SpeedRunError(f"progress must be a function of (completed, total), not {self.progress!r}")
        for name in ("episodes", "seed", "batch", "deadline", "max_missed", "model"):
            object.__setattr__(self, name, convert_numpy_scalars(getattr(self, name)))
        object.__setattr__(self, "log", Path(self.log).expanduser().absolute())  # An agent may call os.chdir.
        if not self.resume and (self.run is not None or self.allow_code_change):
            flag = "--allow-code-change" if self.allow_code_change else "--run"
            raise SpeedRunError(f"{flag} needs --resume")
        _validate_optional_integer("episodes", self.episodes, 1, MAX_EPISODES)
        _validate_optional_integer("seed", self.seed, 0, MAX_SEED)
        _validate_optional_integer("batch", self.batch, 1, math.inf)
        _validate_optional_integer("max_missed", self.max_missed, 1, math.inf)
        if self.deadline is not None:
            validate_seconds("deadline", self.deadline)
        if self.ray is not None:
            require_extra("ray", "--ray", "ray")
        if self.split is not None:
            validate_split(self.split)


class RunOptions(ExecutionOptions, total=False):
    """The keywords of `simulate`, which describes them."""

    seats: Mapping[int, AgentSource]
    pool: str | None
    transport: Transport


@dataclass(frozen=True, kw_only=True)
class RunConfig(ExecutionConfig):
    """Validated `RunOptions`, and the agent of seat 0."""

    agent: AgentSource | None = None
    seats: Mapping[int, AgentSource] = field(default_factory=dict)
    pool: str | None = None
    transport: Transport = "inproc"

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_type("seats", self.seats, Mapping, "a dict from seat index to agent")
        if self.transport not in get_args(Transport):
            raise SpeedRunError(f"transport must be one of {', '.join(get_args(Transport))}, not {self.transport!r}")


class StudyOptions(ExecutionOptions, total=False):
    """The keywords that `evaluate` and `tournament` share. `evaluate` describes them."""

    token_budget: int | None
    regret: int
    without: Sequence[str] | str
    persuasion: int
    probe: bool | int
    scorers: Scorers


class EvaluationOptions(StudyOptions, total=False):
    """The keywords of `evaluate`, which describes them."""

    pools: Sequence[str] | str
    seats: Mapping[int, AgentSource]


class TournamentOptions(StudyOptions, total=False):
    """The keywords of `tournament`, which describes them."""

    lineups: int | None


@dataclass(frozen=True, kw_only=True)
class StudyConfig(ExecutionConfig):
    """Validated `EvaluationOptions` or `TournamentOptions`, and the agents to compare."""

    agents: Entrants = ()
    pools: Sequence[str] | str = ()
    seats: Mapping[int, AgentSource] = field(default_factory=dict)
    without: Sequence[str] | str = ()
    lineups: int | None = None
    token_budget: int | None = None
    regret: int = DEFAULT_REGRET_DECISIONS
    persuasion: int = 0
    probe: bool | int = False
    scorers: Scorers = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_type("seats", self.seats, Mapping, "a dict from seat index to agent")
        _validate_optional_integer("lineups", self.lineups, 1, MAX_LINEUPS)
        _validate_optional_integer("token_budget", self.token_budget, 1, math.inf)
        _validate_optional_integer("regret", self.regret, 0, math.inf)
        _validate_optional_integer("persuasion", self.persuasion, 0, math.inf)
        if isinstance(self.probe, bool):
            object.__setattr__(self, "probe", DEFAULT_PROBE_DECISIONS * self.probe)
        _validate_optional_integer("probe", self.probe, 0, math.inf)
        for flag, count in (("--persuasion", self.persuasion), ("--probe", self.probe)):
            if count and (self.token_budget is not None or self.ray is not None):
                raise SpeedRunError(
                    f"{flag} cannot be combined with --token-budget or --ray, because it calls the agents on this "
                    f"machine outside any run. Finish the study first, and then add {flag} with --resume."
                )
        if self.token_budget is not None and self.ray is not None:
            raise SpeedRunError(
                "--token-budget cannot be combined with --ray, because a cluster cannot check the token budget "
                "before each step; omit one of them"
            )
        if self.split == "train":
            raise SpeedRunError(
                "split must be test or validation, not train, because agents may have been trained on that split"
            )


def build_study_config(kind: StudyKind, agents: Entrants, options: StudyOptions) -> StudyConfig:
    """Validate the options of a study, using the default log of `kind` if `options` names none."""
    options = options.copy()
    options["log"] = options.get("log") or DEFAULT_STUDY_LOGS[kind]
    return StudyConfig(agents=agents, **options)


def _validate_type(name: str, value: object, expected_type: type | UnionType, description: str) -> None:
    if not isinstance(value, expected_type):
        raise SpeedRunError(f"{name} must be {description}, but its type is {type(value).__name__}")


def _validate_optional_integer(name: str, value: int | None, minimum: int, maximum: float) -> None:
    if value is not None:
        validate_integer(name, value, minimum, maximum)
