"""Loads and saves the model that is trained, which is a frozen base model with one LoRA adapter."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, set_seed

from actors.backends.adapter_metadata import AdapterMetadata
from actors.backends.chat_template import ChatFormat
from actors.backends.model_source import ModelSource
from actors.backends.opponent_head import HeadInput, OpponentHead
from actors.backends.weights import has_fast_bf16, load_weights
from speedrun.infra.atomic_write import write_path_atomically
from speedrun.observations.memory import Messages
from trainers.config.recipe import Recipe
from trainers.resources.activation_checkpointing import create_gpu_memory_reader, limit_checkpointing
from trainers.resources.memory_budget import MemoryModel


class PolicyModel(NamedTuple):
    """A trainable model with everything that is saved in its adapter directory.

    Attributes:
        model: The base model with its trainable adapter.
        tokenizer: The model's tokenizer.
        chat_format: The encoder of prompts and decoder of completions.
        metadata: The prompt and the thinking mode with which the adapter must be played.
        head: The opponent head, if the adapter has one.
    """

    model: PeftModel
    tokenizer: PreTrainedTokenizerBase
    chat_format: ChatFormat
    metadata: AdapterMetadata
    head: OpponentHead | None

    @classmethod
    def load(cls, recipe: Recipe, model_name: str) -> Self:
        """Load a base model and add a new adapter, or load an existing adapter for further training.

        Args:
            recipe: The run's settings.
            model_name: The Hub name or the directory of the model or the adapter.

        Raises:
            ModelError: The model cannot be loaded.
        """
        source = ModelSource.resolve(model_name)
        model = _load_trainable_model(recipe, source)
        if torch.cuda.is_available():
            memory_model = MemoryModel.load(recipe)
            limit_checkpointing(model, memory_model, create_gpu_memory_reader(memory_model))
        tokenizer = source.load_tokenizer()
        chat_format = source.load_chat_format(tokenizer, recipe.thinking)
        head = None
        if recipe.head.enabled or source.head_path:
            head = OpponentHead(model, chat_format, source.head_path)
        # The metadata names the prompt function without its directory, which is specific to this machine.
        metadata = AdapterMetadata(Path(recipe.prompt).name, recipe.thinking)
        return cls(model, tokenizer, chat_format, metadata, head)

    def build_prompts(self, inputs: Sequence[HeadInput]) -> list[Messages]:
        """Return the prompts as the model receives them in play, with the prediction line if it has a head."""
        if self.head:
            return self.head.append_predictions(inputs)
        return [head_input.prompt for head_input in inputs]

    def save(self, adapter_directory: Path) -> None:
        """Write the adapter, the tokenizer, the metadata and the head atomically."""
        with write_path_atomically(adapter_directory) as temporary_directory:
            # GRPO adds a second adapter as its KL reference, which is not saved.
            self.model.save_pretrained(temporary_directory, selected_adapters=["default"])
            self.tokenizer.save_pretrained(temporary_directory)
            self.metadata.write(temporary_directory)
            if self.head:
                self.head.save(temporary_directory)


@contextlib.contextmanager
def preserve_adapter_precision(model: PeftModel) -> Iterator[None]:
    """Restore the trainable float32 weights of `model` when the context ends. Create a TRL trainer within it.

    TRL casts the adapter of a quantized model to bfloat16, in which most updates at GRPO's learning rate round to 0.
    """
    weights = [(parameter, parameter.data) for parameter in model.parameters() if parameter.requires_grad]
    yield
    for parameter, data in weights:
        parameter.data = data.to(parameter.device)


def _load_trainable_model(recipe: Recipe, source: ModelSource) -> PeftModel:
    load_options: dict[str, Any] = {}
    if recipe.load_in_4bit:
        load_options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16 if has_fast_bf16() else torch.float32,
        )
    if not torch.cuda.is_available():
        # On a CPU, the backward pass of the fused attention kernel takes three times as long.
        load_options["attn_implementation"] = "eager"
    set_seed(recipe.seed)
    model = load_weights(source, trainable=True, **load_options)
    if source.adapter is None:
        lora_config = LoraConfig(
            r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = get_peft_model(model, lora_config)
    for module in model.modules():
        if isinstance(module, LoraLinear):
            module.cast_input_dtype_enabled = False  # Autocast would immediately undo this cast.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise, sampling would repack a 4-bit layer into a format that supports only inference.
            module.support_avx512bf16_for_cpu = False
    return model
