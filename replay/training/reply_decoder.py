"""Decodes sampled LLM token IDs into the text that `read_reply` parses. Play, training and the reward all use it.

The stop tokens and the reasoning markers come from the model's tokenizer, chat template and generation config.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from speedrun.actions.action import Action
from speedrun.actions.parser import read_reply
from speedrun.actions.reply_formats import find_open_marker

# The chat template renders a probe conversation with these contents, which reveals the text that it puts around them.
_PROBE_QUESTION = "probe question"
_PROBE_REASONING = "probe reasoning"
_PROBE_ANSWER = "probe answer"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Two distinct actions, which show whether `read_reply` skips an action inside reasoning.
_DRAFT_ACTION = Action("home", "defect").to_text()
_FINAL_ACTION = Action("gym", "cooperate").to_text()


class _ReasoningFormat(NamedTuple):
    opening_marker: str
    closing_pattern: re.Pattern[str]


def list_token_ids(value: int | Iterable[int] | None) -> list[int]:
    """Return a config's `eos_token_id`, which may be None, one ID or several, as a list."""
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)


class ReplyDecoder:
    """Decodes one model's completions.

    Args:
        tokenizer: The model's Transformers tokenizer.
        template_options: The keyword arguments of its chat template.
        declared_stop_ids: The stop tokens of the model's generation config.

    Attributes:
        stop_token_ids: The tokenizer's EOS token, `declared_stop_ids` and the chat template's end-of-turn token.
        end_of_turn_id: That end-of-turn token, or the EOS token if the template has none.
    """

    def __init__(
        self, tokenizer: Any, template_options: Mapping[str, object], declared_stop_ids: Iterable[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._template_options = template_options
        self._generation_prompt = self._render_probe(None)
        end_of_turn_ids = self._find_end_of_turn_ids()
        self.stop_token_ids = {*list_token_ids(tokenizer.eos_token_id), *declared_stop_ids, *end_of_turn_ids[-1:]}
        self.end_of_turn_id: int = end_of_turn_ids[-1] if end_of_turn_ids else tokenizer.eos_token_id
        self._trailing_ids = {*self.stop_token_ids, *end_of_turn_ids, *list_token_ids(tokenizer.pad_token_id)}
        self._custom_reasoning_format = next(self._iter_custom_reasoning_formats(), None)

    @property
    def always_reasons(self) -> bool:
        """Whether the template opens the reasoning itself, or uses Harmony's channels, whose analysis has no switch."""
        return self.decode([]) != "" or "<|channel|>" in self._render_probe({"content": _PROBE_ANSWER})

    def decode(self, token_ids: Sequence[int], prompt: str | None = None) -> str:
        """Return the reply without its final stop and padding tokens.

        Other control tokens are kept, so that the parser detects a forged turn. A reply that starts inside reasoning
        gets the opening marker, and reasoning markers that `read_reply` does not know become `<think>` tags.

        Args:
            token_ids: The sampled tokens.
            prompt: The text that the model continued, if the chat template did not render it.
        """
        end = len(token_ids)
        while end and token_ids[end - 1] in self._trailing_ids:
            end -= 1
        text = str(self._tokenizer.decode(list(token_ids[:end]), skip_special_tokens=False))
        if prompt is None:
            prompt = self._generation_prompt
        if self._custom_reasoning_format:
            opening_marker, closing_pattern = self._custom_reasoning_format
            if prompt.rstrip().endswith(opening_marker):
                text = opening_marker + text
            if text.lstrip().startswith(opening_marker):
                return "<think>" + closing_pattern.sub("</think>", text.lstrip().removeprefix(opening_marker), count=1)
        return find_open_marker(prompt) + text

    def _render_probe(self, answer: dict[str, str] | None) -> str:
        """Return what the template renders after a question: the assistant's `answer`, or the generation prompt."""
        messages = [{"role": "user", "content": _PROBE_QUESTION}]
        if answer:
            messages.append({"role": "assistant", **answer})
        options = {**self._template_options, "tokenize": False, "add_generation_prompt": answer is None}
        # A tokenizer may lack a template, and a template is a program that may raise any exception on a probe.
        with contextlib.suppress(Exception):
            return str(self._tokenizer.apply_chat_template(messages, **options)).partition(_PROBE_QUESTION)[2]
        return ""

    def _find_end_of_turn_ids(self) -> list[int]:
        """Return the added tokens, other than white space, with which the template ends an answer."""
        suffix = self._render_probe({"content": _PROBE_ANSWER}).partition(_PROBE_ANSWER)[2]
        added_ids = set(self._tokenizer.get_added_vocab().values())
        token_ids = [
            token_id
            for token_id in self._tokenizer.encode(suffix, add_special_tokens=False)
            if token_id in added_ids and self._tokenizer.decode([token_id]).strip()
        ]
        # Some templates always append the next turn's header, so that the suffix equals the generation prompt.
        return token_ids[:1] if suffix == self._generation_prompt else token_ids

    def _iter_custom_reasoning_formats(self) -> Iterator[_ReasoningFormat]:
        """Yield each reasoning format that the chat template or response template declares and `read_reply` lacks."""
        turn = self._render_probe({"content": _PROBE_ANSWER} | dict.fromkeys(_REASONING_KEYS, _PROBE_REASONING))
        if match := re.search(f"(.*){_PROBE_REASONING}(.*){_PROBE_ANSWER}", turn, re.DOTALL):
            prefix = match[1].strip()
            closing = match[2].strip()
            generation_prompt = self._generation_prompt.strip()
            # If nothing follows the generation prompt, that prompt itself opens the reasoning.
            opening = prefix.removeprefix(generation_prompt).strip() or prefix
            if closing and prefix.startswith(generation_prompt) and not _is_known_to_parser(opening, closing):
                yield _ReasoningFormat(opening, re.compile(r"\s*".join(map(re.escape, closing.split()))))

        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for field in (fields[key] for key in _REASONING_KEYS if key in fields):
            opening = field.get("open")
            closing = field.get("close")
            pattern = re.escape(closing) if isinstance(closing, str) else field.get("close_pattern")
            if isinstance(opening, str) and pattern and read_reply(opening + _DRAFT_ACTION).action:
                yield _ReasoningFormat(opening.strip(), re.compile(pattern))


def _is_known_to_parser(opening: str, closing: str) -> bool:
    """Return whether `read_reply` skips the reasoning between these markers, both when complete and when truncated."""
    truncated_reply = (find_open_marker(opening) or opening) + _DRAFT_ACTION
    complete_reply = truncated_reply + closing + _FINAL_ACTION
    return read_reply(truncated_reply).action is None and read_reply(complete_reply) == read_reply(_FINAL_ACTION)
