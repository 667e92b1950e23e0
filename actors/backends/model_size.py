"""Computes a model's memory from its configuration, without its weights. Here, "token" means an LLM token."""

from typing import NamedTuple, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from actors.backends.model_source import wrap_model_load_errors


class ModelSize(NamedTuple):
    """The dimensions of a model that determine its memory.

    Attributes:
        parameter_count: The number of weights.
        linear_parameter_count: The number of weights in the decoder's linear layers, which can be quantized.
        linear_width_sum: The sum of the input and output widths of those layers.
        layer_count: The number of decoder layers.
        hidden_size: The width of the hidden state.
        cache_values_per_token: The number of values per token in the key-value cache.
    """

    parameter_count: int
    linear_parameter_count: int
    linear_width_sum: int
    layer_count: int
    hidden_size: int
    cache_values_per_token: int

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> Self:
        """Measure the model that `config` describes."""
        model = build_empty_model(config)
        linear_layers = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
        text_config = config.get_text_config()
        head_count = text_config.num_attention_heads
        cache_head_count = getattr(text_config, "num_key_value_heads", None) or head_count
        head_width = getattr(text_config, "head_dim", None) or text_config.hidden_size // head_count
        return cls(
            parameter_count=model.num_parameters(),
            linear_parameter_count=sum(layer.weight.numel() for layer in linear_layers),
            linear_width_sum=sum(layer.in_features + layer.out_features for layer in linear_layers),
            layer_count=text_config.num_hidden_layers,
            hidden_size=text_config.hidden_size,
            cache_values_per_token=2 * text_config.num_hidden_layers * cache_head_count * head_width,
        )


def build_empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model that `config` describes, without allocating its weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def load_model_config(model_name: str) -> PreTrainedConfig:
    """Load the configuration of the full model with the Hub name or directory `model_name`.

    Raises:
        ModelError: The configuration cannot be read, or Transformers lacks the architecture.
    """
    with wrap_model_load_errors(model_name):
        return AutoConfig.from_pretrained(model_name, trust_remote_code=False)
