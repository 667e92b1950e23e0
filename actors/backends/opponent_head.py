"""A linear classification head that predicts each other seat's kind from the model's hidden states.

The predictions are appended to the prompt as text, so the back end that samples the reply is independent of the head.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from actors.backends.chat_template import ChatFormat
from actors.backends.decoding import supports_custom_mask
from actors.backends.model_source import HEAD_FILE
from actors.backends.prefix_tree import IGNORE_INDEX, PrefixTreeBatch
from actors.errors import ModelError
from speedrun.observations.memory import Messages
from speedrun.observations.observation import Observation
from speedrun.observations.opponent_prompt import (
    OPPONENT_CLASSES,
    format_prediction_line,
    format_prediction_prefix,
    list_other_seats,
)

_BATCH_SIZE = 32


class HeadInput(NamedTuple):
    """One input of the opponent head.

    Attributes:
        prompt: The observing seat's prompt, without a prediction line.
        other_seats: The seats whose kinds are predicted.
    """

    prompt: Messages
    other_seats: list[int]

    @classmethod
    def from_observation(cls, prompt: Messages, observation: Observation) -> HeadInput:
        """Return the input that predicts every seat except the observer. `prompt` is rendered from `observation`."""
        return cls(prompt, list_other_seats(observation.seat, observation.scenario.seats))

    def extend_prompt(self, text: str) -> Messages:
        """Return a copy of the prompt with `text` appended to its last message.

        Raises:
            ModelError: The content of the last message is not a string.
        """
        *earlier_messages, last_message = self.prompt
        if not isinstance(last_message.get("content"), str):
            raise ModelError("an opponent head needs a prompt whose last message is plain text")
        return [*earlier_messages, last_message | {"content": last_message["content"] + text}]


class OpponentHead:
    """A linear layer over the hidden state at each seat's number in the prediction line.

    Attributes:
        layer: The linear layer, from the model's hidden size to `OPPONENT_CLASSES`.
    """

    def __init__(self, model: Any, chat_format: ChatFormat, weights_path: Path | None) -> None:
        """Create the head on the device of `model`.

        Args:
            model: A PEFT model.
            chat_format: The chat format of `model`.
            weights_path: The file of a trained head. With None, the weights are zero and predictions are uniform.

        Raises:
            ModelError: `weights_path` is not a head for this model.
        """
        self._model = model
        self._chat_format = chat_format
        hidden_size = model.config.get_text_config().hidden_size
        self.layer = torch.nn.utils.skip_init(torch.nn.Linear, hidden_size, len(OPPONENT_CLASSES), device=model.device)
        for parameter in self.layer.parameters():
            torch.nn.init.zeros_(parameter)
        if weights_path:
            self.load(weights_path)

    def load(self, weights_path: Path) -> None:
        """Replace the layer's weights with those in `weights_path`.

        Raises:
            ModelError: The file cannot be read, or its tensors do not match the layer.
        """
        try:
            self.layer.load_state_dict(load_file(weights_path))
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ModelError(f"{weights_path} is not an opponent head for this model: {reason}") from None

    def save(self, directory: Path) -> None:
        """Write the layer's weights to `HEAD_FILE` in `directory`."""
        save_file(self.layer.state_dict(), directory / HEAD_FILE)

    def compute_logits(self, head_inputs: Sequence[HeadInput]) -> torch.Tensor:
        """Return float32 logits with one row per other seat of each input, in order, and one column per class."""
        sequences, rows, columns = [], [], []
        for row, head_input in enumerate(head_inputs):
            seats = head_input.other_seats
            markers = [format_prediction_prefix(seats[: index + 1]) for index in range(len(seats))]
            prompt = head_input.extend_prompt(markers[-1])
            token_ids, marker_indices = self._chat_format.encode_through_markers(prompt, markers)
            # A prefix tree has no node for the last token of a sequence, so a placeholder follows the last marker.
            sequences.append(torch.tensor([*token_ids, 0]))
            rows += [row] * len(marker_indices)
            columns += marker_indices
        hidden_states = self._compute_hidden_states(sequences, torch.tensor(rows), torch.tensor(columns)).float()
        with torch.autocast(hidden_states.device.type, enabled=False):
            return self.layer(torch.nn.functional.layer_norm(hidden_states, hidden_states.shape[-1:]))

    def _compute_hidden_states(
        self, sequences: list[torch.Tensor], rows: torch.Tensor, columns: torch.Tensor
    ) -> torch.Tensor:
        """Return the last layer's hidden state at the position `columns[i]` of `sequences[rows[i]]`, for each i."""
        padded = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1).to(self._model.device)
        input_ids = padded.clamp(min=0)
        mask = padded >= 0
        backbone = self._model.get_base_model().base_model
        if not supports_custom_mask(self._model):
            return backbone(input_ids=input_ids, attention_mask=mask, use_cache=False).last_hidden_state[rows, columns]
        # A label at the next position makes each requested position a scored node.
        labels = torch.full_like(input_ids, IGNORE_INDEX)
        labels[rows, columns + 1] = 0
        batch = PrefixTreeBatch.from_padded_batch(input_ids, mask, labels, self._model, merge_scores=True)
        inputs = {name: value for name, value in batch.inputs.items() if name != "shift_labels"}
        hidden_states = backbone(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        return hidden_states[batch.scored_nodes[batch.score_indices[rows, columns + 1]]]

    def predict_probabilities(self, head_inputs: Sequence[HeadInput]) -> list[list[float]]:
        """Return the softmax of `compute_logits`, computed in batches and without gradients."""
        with torch.no_grad():
            logits = [self.compute_logits(batch) for batch in itertools.batched(head_inputs, _BATCH_SIZE, strict=False)]
        return list(torch.cat(logits).softmax(1).tolist())

    def append_predictions(
        self, head_inputs: Sequence[HeadInput], probabilities: list[list[float]] | None = None
    ) -> list[Messages]:
        """Return the prompt of each input with its prediction line appended.

        Args:
            head_inputs: The prompts and the seats to predict.
            probabilities: The result of `predict_probabilities(head_inputs)`, if the caller has already computed it.
        """
        remaining_rows = iter(probabilities or self.predict_probabilities(head_inputs))
        prompts = []
        for head_input in head_inputs:
            seat_probabilities = list(itertools.islice(remaining_rows, len(head_input.other_seats)))
            prompts.append(head_input.extend_prompt(format_prediction_line(head_input.other_seats, seat_probabilities)))
        return prompts
