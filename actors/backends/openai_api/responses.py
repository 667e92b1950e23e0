"""Classifies an HTTP response as a model's completion, a transient failure or a permanent failure."""

import contextlib
import email.utils
import json
import math
import re
import time
from typing import Annotated, Any, NamedTuple

import httpx2
import msgspec
from msgspec import Meta, Struct

from actors.infra.token_meter import record_billed_tokens
from replay.playback.run_summary import REFUSAL_FINISH_REASONS
from speedrun.actions.action import Completion
from speedrun.actions.reply_formats import extract_visible_text

type _TokenCount = Annotated[int, Meta(ge=0, le=2**31)]

_TRANSIENT_STATUSES = {408, 409, 425, 429}
# Any other finish reason is the provider's failure, such as "error", "abort" or "insufficient_system_resource".
_FINISH_REASONS = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(
        ("content_filter", "safety", "recitation", "prohibited_content", "blocklist", "spii", "sensitive"),
        "content_filter",
    ),
    **{reason: reason for reason in ("refusal", "repetition", "tool_calls", "function_call")},
}
_FILTER_ERROR = re.compile(
    r"content_filter\b|ResponsibleAIPolicyViolation|content_policy_violation|blocked by content filtering"
    r"|flagged_input|(?:input|prompt) was flagged"
)
# OpenAI's and Anthropic's billing codes, Gemini's daily quota, and a request that exceeds the per-minute quota.
_PERMANENT_QUOTA_ERROR = re.compile(
    "insufficient_quota|credit_balance_exhausted|spend_limit|usage_limit_exceeded|PerDayPer|Request too large for"
)
_TOKEN_LIMIT_ERROR = "max_tokens or model output limit was reached"
_GEMINI_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')
_SURROGATE = re.compile("[\ud800-\udfff]")
_MARKUP = re.compile(r"<[^<>]*+>|\[[^][]*+]|\s++")
_MIN_REASONING_LENGTH = 10


class TransientError(Exception):
    """A failure after which a retry may succeed.

    Attributes:
        retry_after_seconds: The delay that the server requests, or 0.
        suggests_wrong_url: Whether a wrong URL could have caused this failure.
    """

    def __init__(self, message: str, retry_after_seconds: float = 0, *, suggests_wrong_url: bool = False) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds
        self.suggests_wrong_url = suggests_wrong_url


class PermanentError(Exception):
    """A failure that would recur if the request were retried.

    Attributes:
        status: The HTTP status, or the code of an error inside HTTP 200, or None.
    """

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ChatResult(NamedTuple):
    """A model's reply, with the response's metadata.

    Attributes:
        completion: The reply. Reasoning that the server returned separately is prepended as `<think>…</think>`.
        reasoning_tokens: The number of LLM tokens of reasoning that the server reports.
        fingerprint: The response's `system_fingerprint`, or an empty string.
    """

    completion: Completion
    reasoning_tokens: int = 0
    fingerprint: str = ""

    @property
    def has_reasoning(self) -> bool:
        """Whether the model reasoned, visibly or not. A template may leave an empty pair of markers."""
        text = self.completion.text
        hidden_length = len(_MARKUP.sub("", text)) - len(_MARKUP.sub("", extract_visible_text(text)))
        return self.reasoning_tokens > 0 or hidden_length >= _MIN_REASONING_LENGTH


class _ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    thinking: str | list[_ContentPart] | None = None
    refusal: str | None = None


class _Message(Struct):
    content: str | list[_ContentPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class _Choice(Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # Only OpenRouter sends this.
    error: Any = None


class _CompletionDetails(Struct):
    reasoning_tokens: _TokenCount | None = None


class _PromptDetails(Struct):
    cached_tokens: _TokenCount | None = None


class _Usage(Struct):
    prompt_tokens: _TokenCount | None = None
    completion_tokens: _TokenCount | None = None
    total_tokens: _TokenCount | None = None
    completion_tokens_details: _CompletionDetails | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _ResponseBody(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    system_fingerprint: str | None = None
    error: Any = None


def parse_response(response: httpx2.Response, token_limit: int, *, requires_finish_reason: bool) -> ChatResult:
    """Return what the model generated, or its refusal. A provider's failure is detected with any HTTP status.

    Args:
        response: The server's response, with its body read.
        token_limit: The request's limit on LLM tokens, which is reported as the usage if the server omits it from a
            token limit error.
        requires_finish_reason: Whether this server has sent a finish reason before, so that its absence is a failure.

    Raises:
        TransientError: The provider failed, and a retry may succeed.
        PermanentError: The provider failed, and a retry would fail too.
    """
    text = response.content.decode(errors="replace")
    if not response.is_success:
        return _classify_error(response.status_code, f"HTTP {response.status_code}: {text}", response, token_limit)
    try:
        # Unlike msgspec's decoder, this one accepts a lone surrogate: a token limit can split a character.
        document = json.loads(text)
        if isinstance(document, list) and document:  # Gemini wraps an error in a list.
            document = document[0]
        body = msgspec.convert(document, _ResponseBody)
    except (ValueError, RecursionError) as error:
        error_message = f"the response is not a chat completion ({error}): {text}"
        raise TransientError(error_message, suggests_wrong_url=True) from None
    if usage := body.usage:  # A provider also bills a reply that it ends with an error.
        record_billed_tokens(max(usage.total_tokens or 0, (usage.prompt_tokens or 0) + (usage.completion_tokens or 0)))
    if error_object := body.error or (body.choices and body.choices[0].error):
        code = str(error_object.get("code")) if isinstance(error_object, dict) else ""
        status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
        return _classify_error(status, f"an error inside HTTP 200: {json.dumps(error_object)}", response, token_limit)
    if not body.choices:
        raise TransientError(f"the response has no choices: {text}")
    return _parse_choice(body.choices[0], body, requires_finish_reason)


def _classify_error(status: int | None, error_message: str, response: httpx2.Response, token_limit: int) -> ChatResult:
    """Return a result if the error is a content filter or the token limit, which are scored. Otherwise raise."""
    if status in (None, 400, 403, 451) and _FILTER_ERROR.search(error_message):
        return ChatResult(Completion("", finish_reason="content_filter"))
    if status == 400 and _TOKEN_LIMIT_ERROR in error_message:  # Reasoning exhausted the limit. OpenAI reports no usage.
        record_billed_tokens(token_limit)
        return ChatResult(Completion("", 0, token_limit, "length"), reasoning_tokens=token_limit)
    retry_after_seconds = _parse_retry_after(response.headers, error_message)
    # OpenRouter's 402 has a Retry-After when only the budget for requests in flight is exhausted.
    is_transient = (
        status is None or status >= 500 or status in _TRANSIENT_STATUSES or (status == 402 and retry_after_seconds > 0)
    )
    if is_transient and not _PERMANENT_QUOTA_ERROR.search(error_message):
        raise TransientError(error_message, retry_after_seconds)
    raise PermanentError(error_message, status)


def _parse_retry_after(headers: httpx2.Headers, body: str) -> float:
    """Return the retry delay that the server requests, in seconds, or 0."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            seconds = float(headers[name]) / units_per_second
            if 0 <= seconds < math.inf:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(0, email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    match = _GEMINI_RETRY_DELAY.search(body)
    return float(match[1]) if match else 0


def _parse_choice(choice: _Choice, body: _ResponseBody, requires_finish_reason: bool) -> ChatResult:
    message = choice.message or _Message()
    usage = body.usage or _Usage()
    reasoning, answer, refusal = _split_message(message)
    finish_reason = "refusal" if refusal else _normalize_finish_reason(choice, requires_finish_reason)
    # An empty string is the model's reply only if the model generated at least its stop token.
    has_output = reasoning or answer or (message.content == "" and usage.completion_tokens)
    if not has_output and finish_reason in (None, "stop"):
        raise TransientError(f"the reply has no content, and its finish reason is {choice.finish_reason!r}")

    completion_tokens = usage.completion_tokens
    details = usage.completion_tokens_details or _CompletionDetails()
    reasoning_tokens = details.reasoning_tokens or 0
    if completion_tokens is not None and usage.prompt_tokens and usage.total_tokens:
        # Gemini counts reasoning only in the total.
        uncounted_tokens = max(0, usage.total_tokens - usage.prompt_tokens - completion_tokens)
        completion_tokens += uncounted_tokens
        reasoning_tokens = max(reasoning_tokens, uncounted_tokens)
    text = (f"<think>{reasoning}</think>" if reasoning else "") + (refusal or answer)
    completion = Completion(
        _SURROGATE.sub("\ufffd", text),
        usage.prompt_tokens,
        completion_tokens,
        finish_reason,
        cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
        reasoning_tokens=reasoning_tokens or None,
    )
    return ChatResult(completion, reasoning_tokens, body.system_fingerprint or "")


def _normalize_finish_reason(choice: _Choice, is_required: bool) -> str | None:
    native_reason = (choice.native_finish_reason or "").lower()
    if _FINISH_REASONS.get(native_reason) in REFUSAL_FINISH_REASONS:
        return _FINISH_REASONS[native_reason]
    if "error" in native_reason:
        raise TransientError(f"the upstream provider ended the reply with {choice.native_finish_reason!r}")
    if not choice.finish_reason and not is_required:
        return None
    reason = (choice.finish_reason or "").partition(":")[0].lower()  # Gemini writes "content_filter: RECITATION".
    if reason not in _FINISH_REASONS:
        raise TransientError(f"the server ended the reply with the finish reason {choice.finish_reason!r}")
    return _FINISH_REASONS[reason]


def _split_message(message: _Message) -> tuple[str, str, str]:
    """Return the reasoning, the answer and the refusal."""
    parts = message.content if isinstance(message.content, list) else [_ContentPart(text=message.content)]
    reasoning = "".join(_join_text(part) for part in parts if part.type in ("thinking", "reasoning"))
    return (
        message.reasoning or message.reasoning_content or reasoning,
        "".join(part.text or "" for part in parts if part.type in ("text", "output_text")),
        message.refusal or "".join(part.refusal or "" for part in parts),
    )


def _join_text(part: _ContentPart) -> str:
    """Return the text of `part`. Mistral nests a list of text parts in a thinking part."""
    if isinstance(part.thinking, list):
        return "".join(map(_join_text, part.thinking))
    return part.thinking or part.text or ""
