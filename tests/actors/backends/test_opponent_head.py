"""Tests which hidden states the opponent head reads."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors.backends.chat_template import ChatFormat
from actors.backends.opponent_head import HeadInput, OpponentHead
from speedrun.observations.opponent_prompt import format_prediction_prefix
from tests.support.models import SLIDING_WINDOW_CONFIG, save_tiny_model


def find_last_token_index(tokenizer, token_ids, text):
    """Return the index of the token that ends the last occurrence of `text`."""
    return max(index for index in range(len(token_ids)) if tokenizer.decode(token_ids[: index + 1]).endswith(text))


@pytest.mark.parametrize("config_overrides", [{}, SLIDING_WINDOW_CONFIG])
def test_logits_come_from_the_hidden_state_at_each_seat_number_in_the_prediction_line(tmp_path, config_overrides):
    base_path = save_tiny_model(tmp_path / "base", **config_overrides)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_path), LoraConfig(target_modules="all-linear"))
    tokenizer = AutoTokenizer.from_pretrained(base_path)
    chat_format = ChatFormat(tokenizer, thinking=False)
    head = OpponentHead(model, chat_format, None)
    torch.nn.init.normal_(head.layer.weight)
    # The prompts contain text that resembles the prediction line.
    head_inputs = [
        HeadInput([{"role": "user", "content": "Seats 1 2 " * repeat_count}], other_seats)
        for repeat_count, other_seats in [(1, [1, 2]), (5, [0, 9, 12]), (1, [1, 2])]
    ]

    expected = []
    prompts = chat_format.encode(head.append_predictions(head_inputs))
    for head_input, token_ids in zip(head_inputs, prompts, strict=True):
        hidden_states = model.get_base_model().model(torch.tensor([token_ids])).last_hidden_state[0]
        for seat_count in range(1, len(head_input.other_seats) + 1):
            prefix = format_prediction_prefix(head_input.other_seats[:seat_count])
            hidden_state = hidden_states[find_last_token_index(tokenizer, token_ids, prefix)]
            expected.append(head.layer(torch.nn.functional.layer_norm(hidden_state, (32,))))
    torch.testing.assert_close(head.compute_logits(head_inputs), torch.stack(expected), atol=1e-3, rtol=1e-3)
