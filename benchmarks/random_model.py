"""Builds a Qwen3 model with random weights, so that a GPU can be measured without downloading a large model.

Its tokenizer is SmolLM2's with Qwen3's chat template. Every further LLM token of the vocabulary decodes to a whole
action, and the model prefers those tokens. Its replies are therefore valid and differ in reward, which gives GRPO a
gradient. They neither stop early nor repeat each other, which is the worst case for time and memory.
"""

import gc
import itertools
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from trl.chat_template_utils import qwen3_chat_template

from speedrun import Action
from speedrun.constants import LOCATIONS, SIGNALS, STRATEGIES
from speedrun.infra.atomic_write import write_path_atomically
from trainers.config.recipe import DEFAULT_MODEL

_QWEN3_8B_CONFIG = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
# "small" has the width of Qwen3-0.6B and two layers, "medium" is Qwen3-1.7B's shape, and "full" is Qwen3-8B's.
CONFIGS_BY_SIZE = {
    "tiny": _QWEN3_8B_CONFIG
    | {
        "vocab_size": 51200,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    },
    "small": _QWEN3_8B_CONFIG
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2, "num_attention_heads": 16},
    "medium": _QWEN3_8B_CONFIG
    | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "full": _QWEN3_8B_CONFIG,
}
# The output weights of all other tokens are scaled down, so that a few training steps cannot make one the likeliest.
_TEXT_TOKEN_WEIGHT_SCALE = 0.05
_MAX_SHARD_SIZE = "1GB"


def save_random_model(directory: Path, size: str, layer_count: int | None = None) -> None:
    """Save a model and its tokenizer atomically.

    Args:
        directory: The model's directory, which must not exist.
        size: A key of `CONFIGS_BY_SIZE`.
        layer_count: The number of layers, instead of that of `size`.
    """
    architecture = CONFIGS_BY_SIZE[size] | ({"num_hidden_layers": layer_count} if layer_count else {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.chat_template = qwen3_chat_template
    config = transformers.Qwen3Config(**architecture, eos_token_id=tokenizer.eos_token_id)
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data[: len(tokenizer)] *= _TEXT_TOKEN_WEIGHT_SCALE
    with write_path_atomically(directory) as temporary_directory:
        model.save_pretrained(temporary_directory, max_shard_size=_MAX_SHARD_SIZE)
        tokenizer.save_pretrained(temporary_directory)
        _add_action_tokens(temporary_directory / "tokenizer.json", config.vocab_size)
    del model
    gc.collect()
    torch.cuda.empty_cache()


def _add_action_tokens(tokenizer_path: Path, vocabulary_size: int) -> None:
    """Fill the vocabulary with actions. No merge produces these tokens, so the encoding of a text does not change."""
    tokenizer: dict[str, Any] = json.loads(tokenizer_path.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    actions = [Action(*fields).to_text() for fields in itertools.product(LOCATIONS, STRATEGIES, range(2), SIGNALS)]
    for token_id in range(len(vocabulary), vocabulary_size):
        vocabulary[f"{actions[token_id % len(actions)]}{token_id}"] = token_id  # The suffix makes the token unique.
    tokenizer_path.write_text(json.dumps(tokenizer))
