"""Removes the parts of a reply that belong to a model family's chat format: reasoning, headers and stop tokens.

Every alternative of a searched pattern starts with a literal, which lets `re` skip the rest of the text quickly.
"""

import re

_SPACES = "\t\x1f\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_LINE_BREAKS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_HYPHENS = "\u2010\u2011\u2012\u2013\u2212"
# Soft hyphen, joiners, zero-width spaces, direction marks, variation selectors and the byte order mark.
_INVISIBLE_CHARACTERS = "\xad\u034f\u061c\u180e\ufe0e\ufe0f\ufeff" + "".join(
    map(chr, (*range(0x200B, 0x2010), *range(0x202A, 0x202F), *range(0x2060, 0x2070)))
)
_REPLACEMENTS = {
    **dict.fromkeys(_SPACES, " "),
    **dict.fromkeys(_LINE_BREAKS, "\n"),
    **dict.fromkeys(_HYPHENS, "-"),
    **dict.fromkeys(_INVISIBLE_CHARACTERS, ""),
    "\uff5c": "|",  # DeepSeek writes its control tokens with a full-width bar.
}
_ASCII_REPLACEMENTS = {old: new for old, new in _REPLACEMENTS.items() if old.isascii()}

# Markers that enclose reasoning: XML-style tag names, and pairs of special LLM tokens.
_REASONING_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
_REASONING_TOKENS = {
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
}
_CLOSING_MARKERS = _REASONING_TOKENS | {f"<{tag}>": f"</{tag}>" for tag in _REASONING_TAGS}
_MARKER = re.compile(
    "|".join(re.escape(token) for pair in _REASONING_TOKENS.items() for token in pair)
    + rf"|<(?=[\s/a-zA-Z])\s*+/?\s*+(?ai:{'|'.join(_REASONING_TAGS)})\s*+>"
)

# In these formats a reply is a series of messages, and those before the answer are reasoning. Their control tokens are
# valid only there. Servers and trainers that skip special tokens leave the plain words of the last two entries.
_REASONING_MESSAGES = {
    r"<\|channel\|>(?:analysis|commentary)": r"<\|(?:end|call)\|>|(?=<\|channel\|>final)",  # gpt-oss (harmony)
    r"to=self<\|message\|>": r"<\|eom\|>",  # Muse
    r"<\|content_thinking\|>": r"<\|end_message\|>",  # Inkling
    r"analysis(?=[A-Z0-9<{\"]|.*?assistantfinal)": "assistantfinal",
    "to=self": "assistant to=user",
}
_HEADER_PARTS = (
    r"<\|start\|>(?:assistant(?: to=[\w.]++)?|\Z)",
    r"<\|channel\|>(?:final|\Z)",
    r"<\|constrain\|>\w*+",
    "to=user",
    r"<\|(?:message|message_model|content_text|START_RESPONSE|START_TEXT|begin_of_solution)\|>",
)
_PREAMBLE = re.compile(
    r"(?:\s*+(?:{}))*+".format(
        "|".join([*(rf"{start}.*?(?:{end}|\Z)" for start, end in _REASONING_MESSAGES.items()), *_HEADER_PARTS])
    ),
    re.DOTALL,
)

_CONTROL_TOKEN_WITH_CHANNEL = re.compile(r"<\|\w++\|>(?:analysis|commentary|final|assistant)?")

_STOP_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "</s>", "<eos>", "<pad>", "<|pad|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|finetune_right_pad_id|>"),  # Llama
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<end_of_turn>", "<turn|>"),  # Gemma
    *("<|user|>", "<|observation|>"),  # GLM
    *("<|END_RESPONSE|>", "<|END_TEXT|>", "<|END_OF_TURN_TOKEN|>"),  # Command
    *("<|eot|>", "<|eom|>"),  # Muse
    *("<|end_message|>", "<|content_model_end_sampling|>"),  # Inkling
    "<|end▁of▁sentence|>",  # DeepSeek
    "<|end_of_solution|>",  # OpenThinker
)
# Matching the reversed text finds the trailing stop tokens without a search.
_REVERSED_TRAILER = re.compile(r"(?:\s++|{})*+".format("|".join(re.escape(token[::-1]) for token in _STOP_TOKENS)))


def extract_visible_text(reply: str) -> str:
    """Return `reply` without reasoning, headers or final stop tokens, and with plain spaces and line breaks."""
    text = _strip_preamble(normalize_characters(reply))
    text = _strip_preamble(_split_marked_reasoning(text)[0])
    trailer = _REVERSED_TRAILER.match(text[::-1])
    return text[: len(text) - (trailer.end() if trailer else 0)]


def extract_reasoning(reply: str) -> str:
    """Return the parts of `reply` that reasoning markers or a chat format's reasoning messages enclose."""
    text = normalize_characters(reply)
    answer = _strip_preamble(text)
    preamble = _CONTROL_TOKEN_WITH_CHANNEL.sub("", text[: len(text) - len(answer)])
    _, reasoning_parts = _split_marked_reasoning(answer)
    return "\n".join(filter(None, (part.strip() for part in (preamble, *reasoning_parts))))


def find_open_marker(prompt: str) -> str:
    """Return the reasoning marker on which `prompt` ends, or an empty string. The reply then starts as reasoning."""
    prompt = prompt.rstrip()
    return next((marker for marker in _CLOSING_MARKERS if prompt.endswith(marker)), "")


def normalize_characters(text: str) -> str:
    """Replace unusual spaces, line breaks and hyphens with plain ones, and remove invisible characters."""
    # `str.translate` takes a dictionary lookup for each character, and is slower than all of these passes.
    for old, new in (_ASCII_REPLACEMENTS if text.isascii() else _REPLACEMENTS).items():
        text = text.replace(old, new)
    return text


def _strip_preamble(text: str) -> str:
    preamble = _PREAMBLE.match(text)
    return text[preamble.end() :] if preamble else text


def _split_marked_reasoning(text: str) -> tuple[str, list[str]]:
    """Return the visible text, and each section from an opening marker to its closing marker, `</think>` or the end.

    An unmatched closing marker means that the prompt opened the reasoning, so all text before it is reasoning.
    """
    visible_parts: list[str] = []
    reasoning_spans: list[slice] = []
    visible_start = reasoning_start = 0
    expected_marker = None
    for match in _MARKER.finditer(text):
        marker = match[0]
        if marker.startswith("<") and "|" not in marker:
            marker = "".join(marker.split()).lower()
        if expected_marker:
            if marker in (expected_marker, "</think>"):
                reasoning_spans.append(slice(reasoning_start, match.start()))
                visible_start = match.end()
                expected_marker = None
        elif marker in _CLOSING_MARKERS:
            expected_marker = _CLOSING_MARKERS[marker]
            visible_parts.append(text[visible_start : match.start()])
            reasoning_start = match.end()
        else:
            reasoning_spans = [slice(match.start())]
            visible_parts.clear()
            visible_start = match.end()
    if expected_marker:
        reasoning_spans.append(slice(reasoning_start, None))
    else:
        visible_parts.append(text[visible_start:])
    return "".join(visible_parts), [text[span] for span in reasoning_spans]
