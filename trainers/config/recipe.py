"""Defines the schema of a recipe, which holds every setting of a training run.

Each struct is one TOML table, and its field names are the TOML keys. This module does not import PyTorch.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from trainers.config.field_types import (
    Fraction,
    Names,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seed,
    SmallPositiveInt,
)
from trainers.config.memory import Memory
from trainers.config.value import Value

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAIN_POOLS = ("easy", "mixed", "hard", "deceptive")

# These replace the defaults below in a scenario with talk. Its prompts and replies are longer, a lie affects many
# steps, and the values of replies are further apart.
TALK_DEFAULTS: dict[str, Any] = {
    "max_tokens": 160,
    "context": 2048,
    "grpo": {"depth": 14, "value_temperature": 0.3, "final_value_temperature": 0.1},
    "league": {"scripted": ["Honest", "Skeptic", "Bluffer", "Betrayer"]},
}

OptimizerName = Literal["adamw", "muon"]
TrlArguments = Annotated[dict[str, Any], Meta(max_length=200)]


class Lora(Struct, frozen=True):
    """The `[lora]` table, which applies to a new adapter only.

    Attributes:
        rank: The rank of the LoRA matrices.
        alpha: The scaling constant. The adapter's output is multiplied by `alpha / rank`.
    """

    rank: Annotated[int, Meta(ge=1, le=512)] = 16
    alpha: SmallPositiveInt = 32


class Players(Struct, frozen=True):
    """The `data.players` table: the agents that play the episodes from which SFT states are sampled.

    Each value is a relative weight, and determines that agent's fraction of the episodes.

    Attributes:
        planner: The weight of the planner.
        heuristic: The weight of the heuristic baseline.
        friendly: The weight of the friendly baseline.
        hermit: The weight of the hermit baseline.
        random: The weight of the random baseline.
    """

    planner: NonNegativeFloat = 4
    heuristic: NonNegativeFloat = 4
    friendly: NonNegativeFloat = 1
    hermit: NonNegativeFloat = 0.5
    random: NonNegativeFloat = 0.5


class Data(Struct, frozen=True):
    """The `[data]` table, which configures the SFT data set.

    Attributes:
        examples: The number of states to label. 0 skips SFT.
        teacher: The source of the labels: the planner, the search of the classic recipe, or the logged moves.
        pools: The opponent pools to play. If empty, every pool without held-out opponents is played.
        players: The agents that play those pools.
    """

    examples: NonNegativeInt = 4000
    teacher: Literal["planner", "classic", "log"] = "planner"
    pools: Names = ()
    players: Players = Players()


class Sft(Struct, frozen=True):
    """The `[sft]` table, which configures supervised fine-tuning.

    Attributes:
        epochs: The number of passes over the data set.
        batch: The number of examples per optimizer step, summed over all processes.
        accumulation: The number of forward and backward passes per optimizer step. More passes need less memory.
        optimizer: The optimizer of the adapter's weights.
        learning_rate: The peak learning rate, which decays to 0 by the last step.
        warmup_steps: The number of steps to reach the peak, limited to a tenth of all steps.
        checkpoint_every: The number of steps between checkpoints. The last two checkpoints are kept.
        trl: Further arguments of TRL's `SFTConfig`.
    """

    epochs: Annotated[int, Meta(ge=1, le=1000)] = 1
    batch: SmallPositiveInt = 8
    accumulation: SmallPositiveInt = 1
    optimizer: OptimizerName = "adamw"
    learning_rate: PositiveFloat = 2e-4
    warmup_steps: NonNegativeInt = 10
    checkpoint_every: PositiveInt = 100
    trl: TrlArguments = {}


class Stage(Struct, frozen=True):
    """One stage of the GRPO curriculum.

    Attributes:
        pool: The opponent pool whose episodes supply the prompts.
        steps: The number of optimizer steps.
    """

    pool: str
    steps: PositiveInt


class Grpo(Struct, frozen=True):
    """The `[grpo]` table, which configures reinforcement learning.

    A group is the completions of one prompt: every distinct action in an all-action step, and a sample of replies in
    a sampled step.

    Attributes:
        stages: The curriculum, in order. An empty list skips GRPO.
        sampled_fraction: The fraction of the steps that sample their groups. The other steps use the all-action update.
            `load_recipe` replaces "auto" with 1 if the replies have reasoning or free text or if `reward` is "step",
            and otherwise with 0.
        revisit: The fraction of each round's prompts that come from the pool of an earlier stage.
        scripted_fraction: The fraction of the prompts that come from episodes of `data.players` instead of the adapter.
        prompts: The number of groups per optimizer step, summed over all processes.
        generations: The number of completions per sampled group.
        accumulation: The number of forward and backward passes per optimizer step. More passes need less memory.
        candidates: The number of logged states that are ranked by regret per prompt. 1 disables this selection.
        shortlist: The number of groups that are sampled per group that is trained on. The groups whose rewards
            differ most are kept. 1 disables this dynamic sampling.
        round_steps: The number of optimizer steps per round. New episodes are played for each round.
        temperature: The sampling temperature of the completions.
        value_temperature: The temperature of the softmax that converts action values into the target of the first
            all-action step, in units of reward.
        final_value_temperature: That temperature in the last step. It changes geometrically in between.
        min_branch_probability: The target probability below which an all-action step scores only the first LLM token
            of a branch of the reply tree. 0 scores every reply in full, at several times the cost.
        reward: "step" scores the completion's own step. "lookahead" adds the reward of rollouts of `depth` steps, and
            "value" adds a learned value of the rest of the episode. In a scenario with talk, that value is instead the
            mean of such rollouts over the hidden states that the seat considers possible.
        terms: The user's functions, as `file.py:name` or `module:name`, whose results are added to the reward.
        scale_rewards: Whether advantages are divided by the standard deviation of the batch or the group, as in TRL.
        beta: The weight of the KL penalty against the SFT adapter in sampled steps.
        optimizer: The optimizer of the adapter's weights.
        learning_rate: The peak learning rate, which decays to 0 by the last step.
        sampled_rate_factor: The factor on the learning rate in sampled steps, whose gradients are much noisier.
        warmup_steps: The number of steps to reach the peak, limited to a tenth of all steps.
        checkpoint_every: The number of steps between checkpoints. The last two checkpoints are kept.
        players: The models that played in the recipe's `log`. They act in the rollouts of the lookahead reward.
        depth: The number of game steps that the lookahead reward counts.
        played_futures: The number of rollouts per move when `players` act in them.
        played_depth: The number of game steps in which `players` act for an all-action step. In the first of them,
            they repeat their logged moves, so 1 needs no inference.
        trl: Further arguments of TRL's `GRPOConfig`.
    """

    stages: Annotated[tuple[Stage, ...], Meta(max_length=1000)] = tuple(Stage(pool, 25) for pool in MAIN_POOLS)
    sampled_fraction: Fraction | Literal["auto"] = "auto"
    revisit: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    scripted_fraction: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    prompts: SmallPositiveInt = 8
    generations: Annotated[int, Meta(ge=2, le=1024)] = 8
    accumulation: SmallPositiveInt = 1
    candidates: Annotated[int, Meta(ge=1, le=100)] = 6
    shortlist: Annotated[int, Meta(ge=1, le=100)] = 3
    round_steps: SmallPositiveInt = 8
    temperature: PositiveFloat = 1.0
    value_temperature: PositiveFloat = 0.1
    final_value_temperature: PositiveFloat = 0.02
    min_branch_probability: Fraction = 0.02
    reward: Literal["lookahead", "value", "step"] = "lookahead"
    terms: Names = ()
    scale_rewards: Literal["none", "batch", "group"] = "none"
    beta: NonNegativeFloat = 0.02
    optimizer: OptimizerName = "adamw"
    learning_rate: PositiveFloat = 2e-5
    sampled_rate_factor: PositiveFloat = 1.0
    warmup_steps: NonNegativeInt = 10
    checkpoint_every: PositiveInt = 25
    players: Names = ()
    depth: Annotated[int, Meta(ge=1, le=1000)] = 4
    played_futures: SmallPositiveInt = 4
    played_depth: Annotated[int, Meta(ge=1, le=1000)] = 2
    trl: TrlArguments = {}

    @property
    def total_steps(self) -> int:
        """The number of optimizer steps in all stages."""
        return sum(stage.steps for stage in self.stages)

    @property
    def samples_completions(self) -> bool:
        """Whether any step samples completions."""
        return self.sampled_fraction != 0

    def is_sampled_step(self, step: int) -> bool:
        """Return whether the optimizer step `step`, counted from 0, is sampled. Such steps are evenly spaced."""
        fraction = float(self.sampled_fraction)
        return int((step + 1) * fraction) > int(step * fraction)

    def count_step_prompts(self, step: int) -> int:
        """Return the number of prompts that the optimizer step `step` needs before dynamic sampling."""
        return self.prompts * (self.oversampling_factor if self.is_sampled_step(step) else 1)

    @property
    def oversampling_factor(self) -> int:
        """The number of groups that are sampled per group that is trained on."""
        return min(self.shortlist, self.candidates) if self.samples_completions else 1


class Head(Struct, frozen=True):
    """The `[head]` table, which configures the classifier that predicts the other seats' kinds.

    Attributes:
        enabled: Whether to add an opponent head. An adapter that already has one keeps it in any case.
        sft_weight: The weight of the head's loss during SFT.
        grpo_weight: The weight of the head's loss during GRPO.
    """

    enabled: bool = False
    sft_weight: PositiveFloat = 0.1
    grpo_weight: PositiveFloat = 0.02


class League(Struct, frozen=True):
    """The `[league]` table, which configures self-play after GRPO.

    Each generation trains with the settings of `[grpo]`, except for `stages`, `shortlist`, `value_temperature` and
    `players`. The reward "step" becomes "lookahead".

    Attributes:
        generations: The number of generations to train. 0 skips the league.
        scripted: The scripted opponents in the population.
        memory: The number of most recent generations that stay in the population.
        tables: The number of line-ups that each generation plays.
        episodes: The number of episodes per line-up.
        steps: The number of GRPO steps per generation.
        rate_factor: The factor on `grpo.learning_rate`. Each generation restarts its decay on a trained adapter.
        rating_episodes: The number of episodes per line-up in the final tournament. 0 skips the tournament.
        rating_rounds: The number of tournament line-ups per member of the population.
    """

    generations: Annotated[int, Meta(ge=0, le=1000)] = 0
    scripted: Names = ("GreedyMoney", "TitForTat", "Coordinator", "Chameleon")
    memory: Annotated[int, Meta(ge=1, le=64)] = 8
    tables: SmallPositiveInt = 6
    episodes: SmallPositiveInt = 8
    steps: PositiveInt = 16
    rate_factor: PositiveFloat = 1.0
    rating_episodes: NonNegativeInt = 8
    rating_rounds: Annotated[int, Meta(ge=1, le=100)] = 2


# The seeds of GRPO's episodes are hashes of this struct's repr. A change of its name or its fields changes those
# seeds, so a resumed run would not recognize the episodes in its log.
class Actors(Struct, frozen=True):
    """The `[actors]` table, which configures the process that plays episodes for GRPO's prompts.

    Attributes:
        agent: The adapter that is being trained, or a built-in agent, which needs no model memory.
        temperature: The adapter's sampling temperature. At 0, it makes the mistakes that the evaluation would find.
        opening_steps: The heuristic replaces the adapter in the rounds that begin before this GRPO step, so that
            training does not wait for the first episodes.
    """

    agent: Literal["adapter", "planner", "heuristic", "friendly", "hermit", "random"] = "adapter"
    temperature: NonNegativeFloat = 0.0
    opening_steps: NonNegativeInt = 0


class Validation(Struct, frozen=True):
    """The `[validation]` table.

    Attributes:
        states: The number of fixed states on which regret is measured at each checkpoint. 0 skips the measurement.
    """

    states: Annotated[int, Meta(ge=0, le=20_000)] = 256


class Evaluation(Struct, frozen=True):
    """The `[eval]` table, which configures the final comparison of the base model and the adapters.

    Attributes:
        episodes: The number of episodes per pool for each adapter. 0 skips the evaluation.
        base_episodes: The number of episodes per pool for the base model, limited to `episodes`. 0 omits that model.
        pools: The opponent pools to play.
        last_only: Whether to evaluate only the last of the trained adapters.
        split: The split from which the worlds are drawn.
        seed: The seed of the worlds. Runs with the same seed are evaluated in the same worlds.
    """

    episodes: NonNegativeInt = 100
    base_episodes: NonNegativeInt = 100
    pools: Names = MAIN_POOLS
    last_only: bool = False
    split: Literal["test", "validation"] = "test"
    seed: Seed = 1


class Hub(Struct, frozen=True):
    """The `[hub]` table, which names the Hugging Face repositories that receive the results.

    Attributes:
        adapter: The model repository for the final adapter. If empty, the adapter is not uploaded.
        dataset: The data set repository for the SFT data. If empty, the data is not uploaded.
        public: Whether the repositories may be public. If false, an existing public repository is rejected.
    """

    adapter: str = ""
    dataset: str = ""
    public: bool = False


class Recipe(Struct, frozen=True):
    """All settings of a training run. `load_recipe` returns a validated instance.

    Attributes:
        model: A model with a chat template, or an adapter to continue training, as a Hub name or a directory.
        load_in_4bit: Whether to train on NF4 weights. The actors and the evaluation use unquantized weights.
        prompt: "full", "brief", "dialogue", "forecast", or a prompt function as `file.py:name` or `module:name`.
        thinking: Whether the chat template enables reasoning, in SFT, GRPO and play.
        max_tokens: The maximum length of a completion, in LLM tokens.
        context: The maximum length of a prompt plus its completion, in LLM tokens, for vLLM and the memory estimate.
        seed: The seed of the training worlds, the sampling and the initial weights.
        log: The path of a finished log to train on. If empty, the run plays its own episodes.
        seat: The seat of `log` whose states are used.
        engine: The inference back end. "auto" selects vLLM if it is installed, except to sample from a 4-bit model.
        vllm_server: The URL of a vLLM server that plays and samples during GRPO. If empty, the run starts its own.
        processes: The number of training processes, one per GPU.
        report_to: The experiment trackers that receive the metrics, such as "tensorboard" or "wandb".
        scenario: The overrides of the default scenario, as `speedrun.load_scenario` accepts them.
        lora: The size of a new adapter.
        data: The settings of the SFT data set.
        sft: The settings of supervised fine-tuning.
        grpo: The settings of reinforcement learning.
        value: The settings of the learned value function.
        head: The settings of the opponent head.
        league: The settings of self-play.
        actors: The settings of the process that plays episodes during GRPO.
        validation: The settings of the validation regret.
        eval: The settings of the final evaluation.
        memory: An obsolete table, which is ignored.
        hub: The repositories that receive the results.
    """

    model: Annotated[str, Meta(min_length=1)] = DEFAULT_MODEL
    load_in_4bit: bool = False
    prompt: str = "full"
    thinking: bool = False
    max_tokens: PositiveInt = 48
    context: PositiveInt = 1024
    seed: Seed = 0
    log: str = ""
    seat: NonNegativeInt = 0
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    vllm_server: str = ""
    processes: Annotated[int, Meta(ge=1, le=64)] = 1
    report_to: Names = ()
    scenario: dict[str, Any] = {}
    lora: Lora = Lora()
    data: Data = Data()
    sft: Sft = Sft()
    grpo: Grpo = Grpo()
    value: Value = Value()
    head: Head = Head()
    league: League = League()
    actors: Actors = Actors()
    validation: Validation = Validation()
    eval: Evaluation = Evaluation()
    memory: Memory = Memory()
    hub: Hub = Hub()

    @property
    def has_grpo(self) -> bool:
        """Whether any GRPO step runs, in the curriculum or in the league."""
        return bool(self.grpo.stages or self.league.generations)

    @property
    def is_adapter_acting(self) -> bool:
        """Whether the adapter plays episodes while GRPO trains it."""
        return bool(self.grpo.stages) and not self.log and self.actors.agent == "adapter"
