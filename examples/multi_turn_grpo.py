"""Trains on whole episodes with TRL's unmodified GRPOTrainer. Each completion is one conversation.

Usage: python examples/multi_turn_grpo.py [MODEL] [STEP_COUNT] [EPISODE_STEPS]
"""

import sys
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from speedrun import Completion, load_scenario
from speedrun.suite.episode import ChatEpisode

SEED = 1
MAX_REPLY_TOKENS = 40
# Marks where a reply ends in the chat template's output.
REPLY_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"


def play_episode(episode: ChatEpisode, trainer: GRPOTrainer) -> dict[str, Any]:
    """Play `episode`, and return its tokens. `env_mask` is 1 for those that the model sampled."""
    tokenizer, model = trainer.processing_class, trainer.model

    def render(messages: list[dict[str, str]]) -> str:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    prompt_ids = encode(render(episode.build_prompt()))
    completion_ids: list[int] = []
    env_mask: list[int] = []
    while True:
        input_ids = torch.tensor([prompt_ids + completion_ids], device=model.device)
        output_ids = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            generation_config=trainer.generation_config,
            use_cache=True,
        )
        reply_ids = output_ids[0, input_ids.shape[1] :].tolist()
        completion_ids += reply_ids
        env_mask += [1] * len(reply_ids)
        has_ended = reply_ids[-1] == tokenizer.eos_token_id
        text = tokenizer.decode(reply_ids, skip_special_tokens=True)
        episode.play_reply(Completion(text, finish_reason="stop" if has_ended else "length"))
        if episode.is_done:
            break
        # The sampled tokens are kept as they are, because encoding their text again could give other tokens.
        question = episode.build_prompt()[-1]
        suffix = render([question, {"role": "assistant", "content": REPLY_PLACEHOLDER}, question])
        suffix = suffix.partition(REPLY_PLACEHOLDER)[2]
        suffix_ids = encode(suffix.removeprefix(tokenizer.eos_token) if has_ended else suffix)
        completion_ids += suffix_ids
        env_mask += [0] * len(suffix_ids)
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "env_mask": env_mask, "score": episode.score}


def get_episode_scores(score: list[float], **_: object) -> list[float]:
    """Return the reward per step of each episode, which TRL passes on from the rollout function."""
    return score


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", step_count: int | str = 2, episode_steps: int | str = 4
) -> GRPOTrainer:
    """Train a LoRA adapter for `model` for `step_count` steps, and return the trainer."""
    constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report this run's model and hardware to the Hub.
    scenario = load_scenario({"steps": int(episode_steps)})

    def play_worlds(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        """Play one episode per prompt, which is a world's index. TRL repeats each prompt for its group."""
        was_training = trainer.model.training
        trainer.model.eval()
        rollouts = [play_episode(ChatEpisode(scenario, SEED, int(world)), trainer) for world in prompts]
        trainer.model.train(was_training)
        return {key: [rollout[key] for rollout in rollouts] for key in rollouts[0]} | {"logprobs": None}

    config = GRPOConfig(
        "runs/multi_turn_grpo",
        max_steps=int(step_count),
        num_generations=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        max_completion_length=MAX_REPLY_TOKENS,
        learning_rate=1e-5,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        get_episode_scores,
        config,
        Dataset.from_dict({"prompt": [str(world) for world in range(1000)]}),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
        rollout_func=play_worlds,
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
