"""Plays a real model on llama.cpp's server in each memory mode."""

import json
import os
import socket

import httpx2
import pytest
import transformers

from actors import simulate
from replay import data_frame, verify
from tests.support.models import SMOL
from tests.support.processes import ProcessRunner, wait_until
from tests.support.selection import LLAMA_CPP_SKIP_REASON

SERVER_PROGRAM = os.environ.get("SPEEDRUN_TEST_LLAMA_SERVER")
CONTEXT_TOKENS = 2048

pytestmark = pytest.mark.skipif(not SERVER_PROGRAM, reason=LLAMA_CPP_SKIP_REASON)


def convert_to_gguf(path):
    """Write the small model, whose architecture is Llama's, as a GGUF file."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    control_tokens = tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in control_tokens else "NORMAL"] for token in tokens])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the halves of each rotary head.
            weights = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2)
        weights = weights.reshape(parameter.shape)
        writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight",)), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def is_healthy(origin):
    try:
        return httpx2.get(f"{origin}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False


@pytest.fixture(scope="module")
def agent_name(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    convert_to_gguf(directory / "model.gguf")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--model model.gguf --host 127.0.0.1 --port {port} --ctx-size {CONTEXT_TOKENS} --parallel 1 --threads 1"
    with ProcessRunner(directory) as runner:
        runner.start(*options.split(), "--log-disable", program=[SERVER_PROGRAM])
        wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}"))
        yield f"openai:smol@http://127.0.0.1:{port}/v1"


def play_episode(agent_name, log_path, memory, step_count):
    """Return the rows of seat 0, with its prompts and token counts."""
    model = {"memory": memory, "max_tokens": 16}
    simulate(agent_name, scenario={"steps": step_count}, episodes=1, seed=1, model=model, log=log_path)
    verify(log_path)
    return data_frame(log_path, prompts=True, usage=True).query("seat == 0").to_dict("records")


@pytest.mark.parametrize(("memory", "expected_text"), [("history", "Earlier steps:"), ("scratchpad", "<notes>")])
def test_model_plays_with_its_memory_in_the_prompt(agent_name, log_path, memory, expected_text):
    rows = play_episode(agent_name, log_path, memory, 3)
    assert expected_text in rows[-1]["prompt"]
    assert all(row["reply"] and row["prompt_tokens"] > 400 for row in rows)


def test_conversation_is_shortened_when_the_context_is_full(agent_name, log_path):
    rows = play_episode(agent_name, log_path, "conversation", 12)
    prompts = [json.loads(row["prompt"]) for row in rows]
    assert prompts[1][:3] == [*prompts[0], {"role": "assistant", "content": rows[0]["reply"].strip()}]
    assert 2 < len(prompts[-1]) < 2 * 12
    assert all(row["prompt_tokens"] + row["completion_tokens"] <= CONTEXT_TOKENS for row in rows)
