import math

import pytest
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from tests.support.models import save_tiny_model
from trainers import load_recipe
from trainers.core.policy_model import PolicyModel
from trainers.core.trl_internals import ACTIVATION_CHECKPOINTING_ARGUMENT
from trainers.resources.activation_checkpointing import estimate_layer_bytes, limit_checkpointing
from trainers.resources.memory_budget import MemoryModel, count_checkpointed_values

LAYER_COUNT = 4
INPUT_IDS = torch.arange(64).view(2, 32)
# These are the proportions of Qwen3-8B.
MODEL_CONFIG = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}


@pytest.fixture
def recipe(tmp_path):
    model_name = save_tiny_model(tmp_path, num_hidden_layers=LAYER_COUNT, initializer_range=0.02, **MODEL_CONFIG)
    return load_recipe("cpu", {"model": model_name, "lora.rank": 2})


def run_pass(model):
    """Return the gradients of one pass, and the number of layers that the backward pass recomputed."""
    calls = []
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    hooks = [layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1)) for layer in layers]
    model.zero_grad()
    model(input_ids=INPUT_IDS, use_cache=False).logits.square().mean().backward()
    for hook in hooks:
        hook.remove()
    return [weight.grad.clone() for weight in model.parameters() if weight.requires_grad], len(calls) - LAYER_COUNT


def test_each_pass_recomputes_only_the_layers_that_do_not_fit(recipe):
    model = PolicyModel.load(recipe, recipe.model).model.train()
    memory_model = MemoryModel.load(recipe)
    size, bytes_per_value = memory_model.size, memory_model.bytes_per_value
    available_bytes = 0
    limit_checkpointing(model, memory_model, lambda: available_bytes)
    expected_gradients, recomputed_count = run_pass(model)
    assert recomputed_count == 0

    getattr(model, f"{ACTIVATION_CHECKPOINTING_ARGUMENT}_enable")()
    minimum_bytes = INPUT_IDS.numel() * count_checkpointed_values(size) * bytes_per_value
    layer_bytes = estimate_layer_bytes(size, INPUT_IDS.numel(), bytes_per_value)
    for available_layers in (100, -1, 1.5, 0.5):
        available_bytes = minimum_bytes + available_layers * layer_bytes
        gradients, recomputed_count = run_pass(model)
        assert recomputed_count == LAYER_COUNT - min(max(math.floor(available_layers), 0), LAYER_COUNT)
        assert all(map(torch.equal, gradients, expected_gradients, strict=True))


def test_layer_estimate_bounds_the_memory_that_autograd_keeps(recipe):
    model = PolicyModel.load(recipe, recipe.model).model.train()
    model.set_attn_implementation("sdpa")
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.bfloat16()
    weight_addresses = {weight.data_ptr() for weight in model.parameters()}
    kept_bytes = {}

    def record_tensor(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weight_addresses:
            kept_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor), torch.autocast("cpu"):
        hidden_states = model.get_base_model().base_model(input_ids=INPUT_IDS, use_cache=False).last_hidden_state
    assert hidden_states.requires_grad
    estimate = LAYER_COUNT * estimate_layer_bytes(MemoryModel.load(recipe).size, INPUT_IDS.numel(), 2)
    assert 0.6 * estimate < sum(kept_bytes.values()) < estimate
