"""Encodes chat messages as LLM tokens and decodes replies. Inference and training share it, so their text is equal."""

from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError

from actors.backends.config import merge_system_message
from actors.errors import ModelError
from replay.training.reply_decoder import ReplyDecoder
from speedrun.observations.memory import Messages

_PROBE_SYSTEM_TEXT = "probe rules"
_PROBE_USER_TEXT = "probe question"
_PROBE_MESSAGES = [{"role": "system", "content": _PROBE_SYSTEM_TEXT}, {"role": "user", "content": _PROBE_USER_TEXT}]


class ChatFormat(ReplyDecoder):
    """A tokenizer with its chat template. If it has none, a prompt is the plain text of its messages.

    Attributes:
        has_system_role: Whether the template renders system messages.
    """

    def __init__(self, tokenizer: Any, thinking: bool, declared_stop_ids: Iterable[int] = ()) -> None:
        """Probe the chat template of `tokenizer`.

        Args:
            tokenizer: A Transformers tokenizer.
            thinking: The template's `enable_thinking` option.
            declared_stop_ids: The stop token IDs in the model's generation config.

        Raises:
            ModelError: The template rejects or drops messages of plain text.
        """
        super().__init__(tokenizer, {"enable_thinking": thinking}, declared_stop_ids)
        try:  # A template without a system role either raises or drops the message.
            self.has_system_role = _PROBE_SYSTEM_TEXT in self._apply_template(_PROBE_MESSAGES)
        except ModelError:
            self.has_system_role = False
        if not self.has_system_role and _PROBE_USER_TEXT not in self._render_prompt(_PROBE_MESSAGES):
            raise ModelError("the model's chat template drops messages of plain text; use a text model's template")

    def adapt_messages(self, messages: Messages) -> Messages:
        """Return `messages` in a form that the template accepts.

        If the template has no system role, the system message is prepended to the first user message.
        """
        return messages if self.has_system_role else merge_system_message(messages)

    def encode(self, prompts: Sequence[Messages]) -> list[list[int]]:
        """Return the token IDs of each prompt, which end with the template's generation prompt.

        Raises:
            ModelError: The template rejects a prompt.
        """
        return list(self._tokenize([self._render_prompt(prompt) for prompt in prompts]).input_ids)

    def is_prompt_within(self, max_length: float, prompt: Messages) -> bool:
        """Return whether `prompt` has at most `max_length` LLM tokens."""
        return len(self.encode([prompt])[0]) <= max_length

    def encode_replies(self, replies: Sequence[str]) -> list[list[int]]:
        """Return the token IDs with which the model writes each of `replies` after a prompt, including a stop token."""
        prompt = self._render_prompt(_PROBE_MESSAGES)
        # Some tokenizers encode the start of a text differently, so each reply is encoded after a prompt.
        encodings = self._tokenize([prompt + reply for reply in replies])
        return [
            [*token_ids[encodings.char_to_token(index, len(prompt)) :], self.end_of_turn_id]
            for index, token_ids in enumerate(encodings.input_ids)
        ]

    def encode_through_markers(self, prompt: Messages, markers: Sequence[str]) -> tuple[list[int], list[int]]:
        """Encode `prompt` up to the end of the last occurrence of `markers[-1]`.

        Args:
            prompt: Messages that contain `markers[-1]`.
            markers: Strings that are all prefixes of the last one.

        Returns:
            The token IDs, and for each marker the index of the token in which it ends.
        """
        text = self._render_prompt(prompt)
        marker_start = text.rindex(markers[-1])
        encoding = self._tokenize(text[: marker_start + len(markers[-1])])
        token_indices = [encoding.char_to_token(marker_start + len(marker) - 1) for marker in markers]
        return list(encoding.input_ids), token_indices

    def _tokenize(self, text: str | list[str]) -> Any:
        # A chat template writes the special tokens itself.
        return self._tokenizer(text, add_special_tokens=self._tokenizer.chat_template is None)

    def _render_prompt(self, messages: Messages) -> str:
        return self._apply_template(self.adapt_messages(messages))

    def _apply_template(self, messages: Messages) -> str:
        if self._tokenizer.chat_template is None:
            return "".join(f"{message['content']}\n\n" for message in messages)
        options = {"tokenize": False, "add_generation_prompt": True, **self._template_options}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except TemplateError as error:
            roles = [message.get("role") for message in messages]
            raise ModelError(f"the model's chat template rejects a prompt with the roles {roles}: {error}") from None
