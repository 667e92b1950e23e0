"""Compares the `hf:` agent with batched Transformers `generate` on the same prompts.

Usage: python benchmarks/model_play.py [MODEL]
"""

import json
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measurement import Rate, compare_rates, measure_command

from actors import simulate
from actors.agents.loader import load_model
from actors.backends.chat_template import ChatFormat
from actors.backends.config import PromptRenderer
from actors.backends.model_source import ModelSource
from actors.backends.weights import load_weights
from replay import training_rows
from speedrun import Observation
from trainers.config.recipe import DEFAULT_MODEL

BATCH_SIZE = 32
BATCH_COUNT = 2
WARM_UP_DECISION_COUNT = 8
MAX_TOKENS = 32

type BatchPolicy = Callable[[list[Observation]], object]


def load_stock_policy(model: str) -> BatchPolicy:
    """Return a function that decodes greedily with Transformers' `generate`."""
    source = ModelSource.resolve(model)
    tokenizer = source.load_tokenizer()
    weights = load_weights(source).eval()
    render_prompt = PromptRenderer(source.metadata.prompt)

    def generate_replies(observations: list[Observation]) -> object:
        prompt_ids = ChatFormat(tokenizer, False).encode(list(map(render_prompt, observations)))
        inputs = tokenizer.pad({"input_ids": prompt_ids}, padding_side="left", return_tensors="pt").to(weights.device)
        return tokenizer.batch_decode(weights.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS))

    return generate_replies


def sample_observations(count: int, seed: int) -> list[Observation]:
    """Return `count` observations from a new run."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.db")
        simulate(episodes=100, seed=seed, log=log_path)
        return [row["prompt"] for row in training_rows(log_path, count, prompt=lambda observation: observation)]


def measure_decisions_per_second(model: str, implementation: str, seed: int) -> float:
    """Return the rate of the `stock` or the `speedrun` implementation in this process, after a warm-up."""
    decision_count = BATCH_SIZE * BATCH_COUNT
    observations = sample_observations(decision_count + WARM_UP_DECISION_COUNT, seed)
    if implementation == "stock":
        act_batch = load_stock_policy(model)
    else:
        act_batch = load_model(f"hf:{model}", {"max_tokens": MAX_TOKENS}).act_batch
    act_batch(observations[-WARM_UP_DECISION_COUNT:])
    start_time = time.perf_counter()
    for start in range(0, decision_count, BATCH_SIZE):
        act_batch(observations[start : start + BATCH_SIZE])
    return decision_count / (time.perf_counter() - start_time)


def main() -> None:
    """Print the comparison or, given the further arguments IMPLEMENTATION and SEED, the rate of this process."""
    model, *worker_arguments = sys.argv[1:] or [DEFAULT_MODEL]
    if worker_arguments:
        print(json.dumps(measure_decisions_per_second(model, worker_arguments[0], int(worker_arguments[1]))))
        return
    seed = secrets.randbits(32)

    def measure_in_subprocess(implementation: str) -> Rate:
        return Rate.from_output(measure_command(sys.executable, __file__, model, implementation, seed))

    compare_rates(
        {
            "batched generate": lambda: measure_in_subprocess("stock"),
            "the hf: agent": lambda: measure_in_subprocess("speedrun"),
        },
        target_ratio=2,
        unit="decisions/s",
        round_count=1,
    )


if __name__ == "__main__":
    main()
