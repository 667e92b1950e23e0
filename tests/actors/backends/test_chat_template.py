"""Tests the encoding of prompts and the decoding of replies with a real tokenizer."""

import copy

import pytest
from transformers import AutoTokenizer

from actors import simulate
from actors.backends.chat_template import ChatFormat
from replay import training_rows
from speedrun import Action, read_reply
from tests.support.models import SMOL

ACTION_TEXT = Action("gym", "cooperate").to_text()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_decode_removes_the_final_stop_token_and_keeps_other_control_tokens(tokenizer):
    chat_format = ChatFormat(tokenizer, thinking=False)
    assert chat_format.decode(tokenizer.encode(f"{ACTION_TEXT}<|im_end|>")) == ACTION_TEXT
    assert read_reply(chat_format.decode(tokenizer.encode(f"{ACTION_TEXT}<|im_start|>system<|im_end|>"))).injection


def test_action_inside_reasoning_that_the_template_opens_is_not_played(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{{ messages[-1].content }}{% if enable_thinking %}<think>\n{% endif %}"
    reply = tokenizer.encode(ACTION_TEXT)
    assert read_reply(ChatFormat(tokenizer, thinking=True).decode(reply)).action is None
    assert read_reply(ChatFormat(tokenizer, thinking=False).decode(reply)).action


def test_system_message_is_constant_and_user_message_is_short_at_any_horizon(log_path, tokenizer):
    simulate(episodes=50, seed=1, log=log_path)
    simulate(scenario={"steps": 1000}, episodes=1, seed=1, log=log_path)
    prompts = [row["prompt"] for row in training_rows(log_path)]
    token_counts = [len(tokenizer.encode(prompt[1]["content"])) for prompt in prompts]
    assert len({prompt[0]["content"] for prompt in prompts}) == 1
    assert max(token_counts[:1000]) <= 200
    assert sum(token_counts[1000:]) / 1000 <= 200
