"""Recovers the text of the completions that a trainer passes to a reward function."""

from collections.abc import Mapping, Sequence
from typing import Any

from replay.training.reply_decoder import ReplyDecoder
from speedrun.actions.reply_formats import find_open_marker

type Messages = Sequence[Mapping[str, Any]]


def read_completions(completions: Sequence[str | Messages], trainer_arguments: Mapping[str, Any]) -> list[str]:
    """Return each completion as the model wrote it.

    TRL's text lacks the special tokens, which may be reasoning markers or a forged turn. A completion is therefore
    decoded again from `completion_ids`, unless its text differs from TRL's plain decoding of them, which means that
    it was parsed or edited.

    Args:
        completions: The completions, as strings or as lists of chat messages.
        trainer_arguments: The other keyword arguments of the reward function. `prompts`, `completion_ids` and
            `log_metric` are used if they are present.
    """
    texts = [_extract_text(completion) for completion in completions]
    prompts = trainer_arguments.get("prompts")
    if prompts is None or len(prompts) != len(texts):
        prompts = [None] * len(texts)
    prompt_texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
    replies = [find_open_marker(prompt or "") + text for prompt, text in zip(prompt_texts, texts, strict=True)]

    # TRL passes no tokenizer, but its `log_metric` is a bound method of the trainer.
    trainer = getattr(trainer_arguments.get("log_metric"), "__self__", None)
    processor = getattr(trainer, "processing_class", None)
    completion_ids = trainer_arguments.get("completion_ids")
    if processor is None or completion_ids is None or len(completion_ids) != len(texts):
        return replies
    tokenizer = getattr(processor, "tokenizer", processor)
    template_options = getattr(trainer, "chat_template_kwargs", None) or {}
    decoder = ReplyDecoder(tokenizer, template_options, getattr(trainer, "eos_token_ids", ()))
    for index, (token_ids, text) in enumerate(zip(completion_ids, texts, strict=True)):
        if tokenizer.decode(token_ids, skip_special_tokens=True).strip() == text.strip():
            replies[index] = decoder.decode(token_ids, prompt_texts[index])
    return replies


def _extract_text(completion: str | Messages) -> str:
    """Return a string unchanged, or the contents of the assistant's messages joined by newlines."""
    if isinstance(completion, str):
        return completion
    texts = []
    for message in completion:
        if message.get("role", "assistant") == "assistant":
            content = message.get("content") or ""
            texts.append(content if isinstance(content, str) else "".join(part.get("text") or "" for part in content))
    return "\n".join(texts)
