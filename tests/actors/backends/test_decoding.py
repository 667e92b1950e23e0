"""Tests that the optimizations of `BatchDecoder` do not change the generated LLM tokens."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from actors.backends.decoding import BatchDecoder
from tests.support.models import SLIDING_WINDOW_CONFIG, save_tiny_model


def load_float64_model(directory, **config_overrides):
    return AutoModelForCausalLM.from_pretrained(save_tiny_model(directory, **config_overrides), dtype=torch.float64)


@pytest.mark.parametrize("config_overrides", [{}, SLIDING_WINDOW_CONFIG])
def test_batched_decoding_with_a_cached_prefix_equals_transformers_generate(tmp_path, config_overrides):
    model = load_float64_model(tmp_path, **config_overrides)
    prompts = [[5, 6, 7, 8, 9, 10, *suffix] for suffix in ([11], [12, 13, 14, 15], [11, 16])]
    expected = [
        model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    decoder = BatchDecoder(model, stop_token_ids={expected[1][2]}, temperature=0, token_limit=6)
    assert decoder.generate(prompts[:1], [0]) == expected[:1]
    assert decoder.generate(prompts, [0] * 3) == [expected[0], expected[1][:3], expected[2]]


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_drafts_and_shared_rows_reduce_forward_passes_without_changing_tokens(tmp_path, temperature):
    model = load_float64_model(tmp_path)

    def create_decoder():
        return BatchDecoder(model, stop_token_ids=set(), temperature=temperature, token_limit=12)

    prompts = [[5, 6, 7], [5, 6, 8, 9], [5, 10]] * 4
    seeds = list(range(12))
    expected = [create_decoder().generate([prompt], [seed])[0] for prompt, seed in zip(prompts, seeds, strict=True)]
    decoder = create_decoder()
    forward_passes = []
    model.register_forward_hook(lambda *_: forward_passes.append(None))
    for _ in range(4):  # The draft model learns these replies.
        forward_passes.clear()
        assert decoder.generate(prompts, seeds) == expected
    assert len(forward_passes) < 8
    new_prompts = [[5, 6, 7], [5, 11]] * 3
    assert decoder.generate(new_prompts, seeds[6:]) == create_decoder().generate(new_prompts, seeds[6:])


class ReadCounter(TorchFunctionMode):
    """Counts the calls that make the host wait for a tensor's values."""

    READING_METHODS = ("__bool__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "numpy", "tolist")
    read_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.read_count += function.__name__ in self.READING_METHODS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_each_forward_pass_reads_one_tensor_from_the_device(tmp_path, temperature):
    model = load_float64_model(tmp_path)
    decoder = BatchDecoder(model, stop_token_ids=set(), temperature=temperature, token_limit=12)
    prompts = [[5, 6, 7], [5, 6, 8, 9], [5, 10]] * 4
    read_counts = []
    with ReadCounter() as counter:
        model.register_forward_hook(lambda *_: read_counts.append(counter.read_count))
        decoder.generate(prompts, [0] * 12)  # This caches the prefix.
        for _ in range(4):  # The later calls verify drafts.
            read_counts.clear()
            decoder.generate(prompts, list(range(12)))
            assert read_counts == list(range(read_counts[0], counter.read_count))
