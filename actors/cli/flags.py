"""Defines the flags that several commands share. Their defaults come from `actors.config`.

Cyclopts derives each flag's name from its field, and its help text from the field's docstring or `Parameter`.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from actors.cli.agent_selection import AgentSelection, AgentsFileFlag
from actors.config import (
    DEFAULT_AGENT,
    DEFAULT_PROBE_DECISIONS,
    DEFAULT_REMOTE_DEADLINE_SECONDS,
    DEFAULT_RUN_EPISODES,
    DEFAULT_RUN_SPLIT,
    DEFAULT_STUDY_EPISODES,
    DEFAULT_STUDY_LOGS,
    DEFAULT_STUDY_SPLIT,
    AgentSource,
    ExecutionConfig,
    ExecutionOptions,
    Hosting,
    RunConfig,
    RunOptions,
    StudyConfig,
    StudyOptions,
    Transport,
)
from speedrun.config.scenario_loader import DEFAULT_POOL, DEFAULT_SCENARIO
from speedrun.constants import Split

RUN_GROUP = Group("Run", sort_key=0)
STUDY_GROUP = Group("Study", sort_key=0)

AGENT_FORMS_HELP = (
    "a built-in agent (such as heuristic, hermit or planner), file.py:name, module:name, hf:MODEL, vllm:MODEL or "
    "openai:MODEL@URL"
)

JsonFlag = Annotated[bool, Parameter(help="Print the result as one JSON object.")]
VerboseFlag = Annotated[bool, Parameter(help="Also print debug messages to standard error.")]
PoolFlag = Annotated[
    str | None,
    Parameter(
        help="The pool of opponents that fills the other seats: easy, mixed, hard, deceptive, wild, heldout, or a pool "
        f"that the scenario defines. The default is {DEFAULT_POOL}."
    ),
]
ScorerFlag = Annotated[
    list[str],
    Parameter(
        help="Your function from an episode's rows to a number, written file.py:name or module:name. Its mean becomes "
        "a column of the scores. Repeat the flag for each scorer.",
        show_default=False,
    ),
]
ScenarioFlag = Annotated[
    str | None,
    Parameter(
        help="The variant of the game: classic, cutthroat, negotiation, society, or a TOML file of overrides. "
        f"The default is {DEFAULT_SCENARIO}."
    ),
]


@Parameter(name="*", group="Remote agents")
@dataclass(kw_only=True)
class HostFlags:
    """The flags that configure how remote agents connect."""

    bind: str = Hosting.bind
    """The TCP address to listen on. Write * as the port to use any free port."""
    advertise: str | None = Hosting.advertise
    """The HOST or HOST:PORT to write in the invites, if agents connect through a tunnel or by another name."""
    wait: float = Hosting.wait
    """The number of seconds to wait for an agent to connect or reconnect, or for its model provider to recover."""
    secret_file: Path | None = None
    """A file that stores the host's secret, so that every run has the same invites. It is created if it is missing."""
    plain: bool = Hosting.plain
    """Disable encryption, for agents whose ZeroMQ binding lacks CURVE. Anyone on the network path can then take a
    seat."""

    def build_hosting(self) -> Hosting:
        """Return the validated hosting options. Those without a flag have their defaults."""
        return Hosting(**asdict(self))


@dataclass(kw_only=True)
class _ExecutionFlags:
    """The flags that runs and studies share."""

    agents: AgentsFileFlag = None
    seed: int | None = None
    """The seed that determines all random events. By default, a secret 128-bit seed is generated and logged."""
    scenario: ScenarioFlag = None
    batch: int | None = None
    """The number of episodes that are played concurrently. The default is the smallest that any agent requests."""
    deadline: Annotated[
        float | None,
        Parameter(
            help="The number of seconds that an agent has for one step of a batch. "
            f"The default is {DEFAULT_REMOTE_DEADLINE_SECONDS:g} for a remote agent and unlimited for a local one."
        ),
    ] = None
    max_missed: int = ExecutionConfig.max_missed
    """Stop when one seat misses this number of deadlines in a row."""
    resume: bool = ExecutionConfig.resume
    """Continue the log's unfinished run instead of starting a new one."""
    run: str | None = None
    """With --resume, the index or the ID of the run to continue, if several are unfinished."""
    allow_code_change: bool = ExecutionConfig.allow_code_change
    """With --resume, continue although an agent's code was edited. The log records the change."""
    ray: str | None = None
    """Distribute the episodes over the Ray cluster at this address: HOST:PORT, ray://HOST:PORT or auto."""

    def _build_execution_options(self) -> ExecutionOptions:
        return ExecutionOptions(
            seed=self.seed,
            scenario=self.scenario,
            batch=self.batch,
            deadline=self.deadline,
            max_missed=self.max_missed,
            resume=self.resume,
            run=self.run,
            allow_code_change=self.allow_code_change,
            ray=self.ray,
        )


@Parameter(name="*", group=STUDY_GROUP)
@dataclass(kw_only=True)
class StudyFlags(_ExecutionFlags):
    """The flags that `eval` and `tournament` share."""

    agent: Annotated[
        list[str],
        Parameter(
            help=f"An agent to compare: {AGENT_FORMS_HELP}. Write remote to print an invite for an agent on another "
            "machine. Repeat the flag for each agent.",
            show_default=False,
        ),
    ] = field(default_factory=list)
    episodes: Annotated[
        int | None,
        Parameter(
            help=f"The number of episodes per agent and pool in an evaluation ({DEFAULT_STUDY_EPISODES['eval']} by "
            f"default), or per line-up in a tournament ({DEFAULT_STUDY_EPISODES['tournament']} by default)."
        ),
    ] = None
    split: Annotated[
        Literal["test", "validation"] | None,
        Parameter(help=f"The data split to sample the episodes from. The default is {DEFAULT_STUDY_SPLIT}."),
    ] = None
    log: Annotated[
        Path | None,
        Parameter(help=f"The log file to append to. The default is {' or '.join(DEFAULT_STUDY_LOGS.values())}."),
    ] = None
    token_budget: int | None = None
    """Stop before the agents on this machine together exceed this number of prompt and completion LLM tokens."""
    regret: int = StudyConfig.regret
    """The number of decisions per agent and pool to sample for estimating regret, which is the reward lost against the
    planner's best action. Pass 0 to skip the estimate."""
    persuasion: int = StudyConfig.persuasion
    """With talk, the number of logged messages per agent to withhold afterwards, to measure whether the moves of models
    and Python agents change. Each costs two more calls to each recipient."""
    probe: bool = False
    """Afterwards, ask each model what it believed about the other seats' kinds and next moves, in a sample of its
    decisions."""
    probe_decisions: Annotated[
        int | None,
        Parameter(help=f"Use --probe with this number of decisions per model instead of {DEFAULT_PROBE_DECISIONS}."),
    ] = None
    scorer: ScorerFlag = field(default_factory=list)

    def build_options(self) -> StudyOptions:
        """Return the keywords of `evaluate` or `tournament` that these flags set. `agent` is not among them."""
        options: StudyOptions = {
            **self._build_execution_options(),
            "episodes": self.episodes,
            "split": self.split,
            "token_budget": self.token_budget,
            "regret": self.regret,
            "persuasion": self.persuasion,
            "probe": self.probe if self.probe_decisions is None else self.probe_decisions,
            "scorers": tuple(self.scorer),
            "without": (),
        }
        if self.log is not None:
            options["log"] = self.log
        return options


@Parameter(name="*", group=RUN_GROUP)
@dataclass(kw_only=True)
class RunFlags(_ExecutionFlags):
    """The flags that `run` and `host` share."""

    agent: Annotated[
        str | None, Parameter(help=f"The agent in seat 0: {AGENT_FORMS_HELP}. The default is {DEFAULT_AGENT}.")
    ] = None
    seat: Annotated[list[str], Parameter(show_default=False)] = field(default_factory=list)
    """Put an agent in seat N instead of an opponent from the pool, written N=AGENT. Repeat the flag for each seat.
    With speedrun host, N=remote prints an invite for that seat; seat 0 is remote if no other is."""
    pool: PoolFlag = None
    episodes: Annotated[
        int | None, Parameter(help=f"The number of episodes to play. The default is {DEFAULT_RUN_EPISODES}.")
    ] = None
    split: Annotated[
        Split | None,
        Parameter(
            help="The data split to sample the episodes from. One seed generates unrelated episodes in each split, "
            f"and training reads only train. The default is {DEFAULT_RUN_SPLIT}."
        ),
    ] = None
    log: Path = Path(RunConfig.log)
    """The log file to append the run to."""
    transport: Transport = RunConfig.transport
    """How local agents exchange messages: inproc runs them all in one process, and ipc or tcp runs each in its own."""

    def build_arguments(self) -> tuple[AgentSource | None, RunOptions]:
        """Return the agent and the keywords of `simulate` that these flags set."""
        selection = AgentSelection(self.agents, self.seat)
        return selection.select_agent(self.agent), {
            **self._build_execution_options(),
            "seats": selection.seats,
            "pool": self.pool,
            "episodes": self.episodes,
            "split": self.split,
            "log": self.log,
            "transport": self.transport,
        }
