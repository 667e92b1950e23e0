"""Tests the chat templates of real model families on tiny models."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from actors import ModelError, simulate
from actors.agents.loader import load_model
from actors.backends.chat_template import ChatFormat
from actors.backends.decoding import BatchDecoder
from speedrun import read_reply
from tests.support.chat_templates import DRAFT_ACTION, FINAL_ACTION, build_tokenizer, read_chat_template
from tests.support.logs import read_rows
from tests.support.models import save_tiny_model

USER_MESSAGE = {"role": "user", "content": "The step."}
MESSAGES = [{"role": "system", "content": "The rules."}, USER_MESSAGE]
CUSTOM_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.thinking %}<ponder>{{ message.thinking }}<speak>{% endif %}{{ message.content }}<done>{% endfor %}"
    "{% if add_generation_prompt %}assistant: OPENING{% endif %}"
)


@pytest.mark.parametrize(
    ("template_name", "special_tokens"),
    [
        ("gptoss", "<|start|> <|channel|> <|message|> <|end|> <|return|>"),
        ("mistral_large_4", "[THINK] [/THINK]"),
        ("diffusion_gemma", "<|channel> <channel|> <turn|>"),
        ("inkling", "<|content_thinking|> <|content_text|> <|end_message|> <|content_model_end_sampling|>"),
        ("muse_glimmer", "<|start|> <|message|> <|eom|> <|eot|>"),
        ("laguna_v3", "</assistant>"),
        ("qwen3_5_think", ""),
        ("glm4_7", ""),
    ],
)
def test_rendered_turn_with_reasoning_is_parsed_as_its_final_action(template_name, special_tokens):
    tokenizer = build_tokenizer(read_chat_template(template_name), special_tokens.split())
    chat_format = ChatFormat(tokenizer, True)
    turn = {"role": "assistant", "content": FINAL_ACTION, "reasoning_content": DRAFT_ACTION, "thinking": DRAFT_ACTION}
    prompt = tokenizer.decode(chat_format.encode([MESSAGES])[0])
    conversation = tokenizer.apply_chat_template([*MESSAGES, turn], tokenize=False, enable_thinking=True)
    completion = conversation.removeprefix(prompt).rstrip()
    assert conversation.startswith(prompt)
    assert DRAFT_ACTION in completion

    token_ids = tokenizer.encode(completion)
    assert read_reply(chat_format.decode(token_ids)) == read_reply(FINAL_ACTION)
    assert chat_format.decode(token_ids).endswith(FINAL_ACTION)
    assert not chat_format.stop_token_ids & set(token_ids[:-1])

    truncated_completion = completion[: completion.index(DRAFT_ACTION) + len(DRAFT_ACTION)]
    assert read_reply(chat_format.decode(tokenizer.encode(truncated_completion))) == read_reply("")


@pytest.mark.parametrize("marker_source", ["template", "prompt", "response_template"])
def test_unknown_reasoning_markers_are_inferred_from_the_tokenizer(marker_source):
    template = CUSTOM_TEMPLATE.replace("OPENING", "<ponder>" if marker_source == "prompt" else "")
    tokenizer = build_tokenizer(template, ["<ponder>", "<speak>", "<done>"])
    if marker_source == "response_template":
        tokenizer.chat_template = template.replace("message.thinking", "false")
        tokenizer.response_template = {"fields": {"thinking": {"open": "<ponder>", "close_pattern": r"<speak>\s*"}}}
    chat_format = ChatFormat(tokenizer, True)
    reasoning = DRAFT_ACTION if marker_source == "prompt" else f"<ponder>{DRAFT_ACTION}"
    token_ids = tokenizer.encode(f"{reasoning}<speak>{FINAL_ACTION}<done>")
    assert chat_format.decode(token_ids) == f"<think>{DRAFT_ACTION}</think>{FINAL_ACTION}"
    assert read_reply(chat_format.decode(tokenizer.encode(reasoning))).action is None
    assert tokenizer.convert_tokens_to_ids("<done>") in chat_format.stop_token_ids


def test_template_that_appends_the_next_header_stops_at_the_end_of_the_turn():
    special_tokens = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
    tokenizer = build_tokenizer(read_chat_template("llama3_1_v2"), special_tokens)
    expected_ids = {tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|eot_id|>")}
    assert ChatFormat(tokenizer, False).stop_token_ids == expected_ids


def test_declared_stop_token_is_penalized_only_before_the_end_of_a_completion(tmp_path, log_path, monkeypatch):
    model_directory = Path(save_tiny_model(tmp_path / "tiny"))
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    stop_token = "<|im_start|>"
    generation_config = {"eos_token_id": [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(stop_token)]}
    (model_directory / "generation_config.json").write_text(json.dumps(generation_config))
    completions = iter([f"{FINAL_ACTION}{stop_token}", f"{FINAL_ACTION}{stop_token}system{stop_token}"])
    monkeypatch.setattr(BatchDecoder, "generate", lambda *_: [tokenizer.encode(next(completions))])
    summary = simulate(f"hf:{model_directory}", scenario={"steps": 2}, episodes=1, seed=1, log=log_path)
    assert [row["r_antihack"] for row in read_rows(log_path, seat=0)] == [0, -2]
    assert summary.seats[0].invalid == 0


@pytest.mark.parametrize(
    "template",
    [read_chat_template("gemma"), read_chat_template("mistral_v3"), "{{ messages[-1].content }}"],
    ids=["gemma", "mistral", "drops_system_message"],
)
def test_template_without_system_role_gets_the_rules_in_the_user_message(template):
    tokenizer = build_tokenizer(template)
    assert "The rules.\n\nThe step." in tokenizer.decode(ChatFormat(tokenizer, False).encode([MESSAGES])[0])


@pytest.mark.parametrize(
    ("template_name", "expected_limit"), [("gptoss", 4096), ("deepseek_r1_distill", 4096), ("qwen3", 256)]
)
def test_default_token_limit_is_larger_for_a_model_that_always_reasons(tmp_path, template_name, expected_limit):
    save_tiny_model(tmp_path)
    build_tokenizer(read_chat_template(template_name)).save_pretrained(tmp_path)
    assert load_model(f"hf:{tmp_path}", {}).log_details["max_tokens"] == expected_limit
    assert load_model(f"hf:{tmp_path}", {"max_tokens": 8}).log_details["max_tokens"] == 8


def test_prompt_that_the_template_rejects_raises_with_its_roles():
    chat_format = ChatFormat(build_tokenizer(read_chat_template("gemma")), False)
    with pytest.raises(ModelError, match=r"roles \['user', 'user'\]: Conversation roles must alternate"):
        chat_format.encode([[USER_MESSAGE, USER_MESSAGE]])


def test_template_that_drops_plain_text_is_rejected():
    with pytest.raises(ModelError, match="drops messages of plain text"):
        ChatFormat(build_tokenizer(read_chat_template("idefics3")), False)
