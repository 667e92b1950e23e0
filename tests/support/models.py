"""A small pretrained model, and tiny models with random weights for tests that need no sensible replies."""

import copy
import functools
import json
import random
import tempfile
from pathlib import Path

import torch
import transformers

from actors import simulate
from actors.backends.chat_template import ChatFormat
from actors.backends.config import PromptRenderer
from replay import training_rows
from speedrun import Action
from trainers.config.recipe import DEFAULT_MODEL as SMOL

__all__ = ["SLIDING_WINDOW_CONFIG", "SMOL", "build_tiny_tokenizer", "save_action_model", "save_tiny_model"]

# Overrides for `save_tiny_model` that give an architecture which does not support a custom attention mask.
SLIDING_WINDOW_CONFIG = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}


@functools.cache
def build_tiny_tokenizer():
    """Return SmolLM2's tokenizer and chat template, with a vocabulary that is trained on the game's text.

    With all 49,152 LLM tokens, the output layer would take nearly all of a tiny model's time.
    """
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.db")
        simulate("random", scenario={"steps": 3}, episodes=20, seed=1, log=log_path)
        rows = [row for prompt in ("full", "brief") for row in training_rows(log_path, prompt=PromptRenderer(prompt))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    texts = [tokenizer.apply_chat_template(row["prompt"], tokenize=False) for row in rows]
    return tokenizer.train_new_from_iterator(texts, 1024, show_progress=False)


@functools.cache
def _build_tiny_model_files(chat_template, config_overrides_json):
    """Return the contents of the model's files by name, and PyTorch's random state after its initialization."""
    tokenizer = copy.deepcopy(build_tiny_tokenizer())
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    default_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "initializer_range": 0.5,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    config = transformers.Qwen3Config(**default_config | json.loads(config_overrides_json))
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        transformers.Qwen3ForCausalLM(config).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return {path.name: path.read_bytes() for path in Path(directory).iterdir()}, torch.get_rng_state()


def save_tiny_model(directory, chat_template=None, **config_overrides):
    """Save a Qwen3 model with seeded random weights and its tokenizer, and return `directory` as a string.

    Each architecture is built once per process. PyTorch's random state afterwards is the same on every call.
    """
    contents_by_name, rng_state = _build_tiny_model_files(chat_template, json.dumps(config_overrides, sort_keys=True))
    torch.set_rng_state(rng_state)
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, content in contents_by_name.items():
        Path(directory, name).write_bytes(content)
    return str(directory)


def save_action_model(directory, prompts):
    """Save a tiny model trained to answer `prompts` with a random action, so that its samples differ in reward."""
    save_tiny_model(directory, initializer_range=0.02)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    encoded_prompts = ChatFormat(tokenizer, thinking=False).encode(prompts)
    rng = random.Random(0)
    for _ in range(120):
        for prompt in rng.sample(encoded_prompts, 2):
            action = Action(rng.choice(["office", "home", "social"]), "cooperate", rng.randrange(3), "help")
            reply = [*tokenizer(action.to_text()).input_ids, tokenizer.eos_token_id]
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return str(directory)
