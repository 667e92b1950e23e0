"""One mock for each provider's chat completions API. Each enforces what its docs, source or users' reports state."""

from tests.support.openai_mocks import GYM_REPLY, build_completion, build_error, is_probe

REASONING_TOKENS = 5000
REASONING_TEXT = "I weigh the gym against the office."
STANDARD_FIELDS = {"url", "headers", "model", "messages", "max_tokens", "max_completion_tokens", "temperature", "top_p"}


class ProviderMock:
    """One model on one provider.

    `reasoning` is "never", "optional" (off by default), "default" (on by default) or "always".
    `reasoning_states` collects whether the model reasoned, for each request that is not a probe.
    """

    url = ""
    path = "/v1/chat/completions"
    fingerprint = None
    key_header = "authorization", "Bearer provider-key"
    token_limit_names = "max_completion_tokens", "max_tokens"
    reasons_on_probe = True
    reasoning_field = None

    def __init__(self, reasoning, *, has_system_role=True, max_token_limit=128_000):
        self.reasoning = reasoning
        self.has_system_role = has_system_role
        self.max_token_limit = max_token_limit
        self.reasoning_states = set()

    def find_error(self, request, is_reasoning):
        """Return the message of an HTTP 400, or None."""

    def read_reasoning_flag(self, request):
        """Return whether `request` enables or disables reasoning, or None."""
        effort = request.get("reasoning_effort")
        return None if effort is None else effort != "none"

    def respond(self, request):
        if not request["url"].endswith(f"{self.url}{self.path}"):
            return build_error(404, "Not found")
        if self.key_header and self.key_header not in request["headers"].items():
            return build_error(401, "Invalid key")
        reasoning_flag = self.read_reasoning_flag(request) if self.reasoning in ("optional", "default") else None
        is_reasoning = self.reasoning in ("default", "always") if reasoning_flag is None else reasoning_flag
        if message := self.find_error(request, is_reasoning):
            return self.build_rejection(message)
        if is_probe(request):
            return self.build_reply("43", "stop", 30 if is_reasoning and self.reasons_on_probe else 0)
        self.reasoning_states.add(is_reasoning)
        if is_reasoning and self.get_token_limit(request) < REASONING_TOKENS:
            return self.build_reply("", "length", self.get_token_limit(request))
        return self.build_reply(GYM_REPLY, "stop", REASONING_TOKENS if is_reasoning else 0)

    def get_token_limit(self, request):
        (limit,) = (request[name] for name in self.token_limit_names if name in request)
        return limit

    def has_unsupported_role(self, request):
        return not self.has_system_role and request["messages"][0]["role"] == "system"

    def build_rejection(self, message):
        return build_error(400, message)

    def build_reply(self, content, finish_reason, reasoning_tokens):
        reasoning = {self.reasoning_field: REASONING_TEXT} if reasoning_tokens and self.reasoning_field else {}
        status, headers, body = build_completion(content, finish_reason, **reasoning)
        body["usage"] |= self.build_usage(reasoning_tokens)
        return status, headers, body | {"system_fingerprint": self.fingerprint}

    def build_usage(self, reasoning_tokens):
        return {"completion_tokens": 20 + reasoning_tokens, "total_tokens": 420 + reasoning_tokens}


class OpenAI(ProviderMock):
    url = "https://api.openai.com"

    def find_error(self, request, is_reasoning):
        known_fields = STANDARD_FIELDS | {"seed"} | (set() if self.reasoning == "never" else {"reasoning_effort"})
        if unknown_fields := request.keys() - known_fields:
            return f"Unrecognized request argument supplied: {min(unknown_fields)}"
        if self.reasoning != "never" and "max_tokens" in request:
            return (
                "Unsupported parameter: 'max_tokens' is not supported with this model. "
                "Use 'max_completion_tokens' instead."
            )
        if is_reasoning and request.get("temperature", 1) != 1:
            return "Unsupported value: 'temperature' does not support 0.0 with this model."
        if is_reasoning and "top_p" in request:
            return "Unsupported parameter: 'top_p' is not supported with this model."
        if self.reasoning == "always" and request.get("reasoning_effort") == "none":
            return "Unsupported value: 'reasoning_effort' does not support 'none' with this model."
        return None

    def build_usage(self, reasoning_tokens):
        details = {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}
        return super().build_usage(reasoning_tokens) | details


class Gateway(OpenAI):
    """OpenAI's API behind another host."""

    url = "https://gateway.example.com"


class Azure(OpenAI):
    url = "https://resource.openai.azure.com"
    path = "/openai/v1/chat/completions"
    key_header = "api-key", "provider-key"


class Anthropic(ProviderMock):
    """It ignores `seed` and `reasoning_effort`, and returns no reasoning."""

    url = "https://api.anthropic.com"
    reasons_on_probe = False

    def read_reasoning_flag(self, request):
        return request["thinking"]["type"] == "enabled" if "thinking" in request else None

    def find_error(self, request, is_reasoning):
        thinking = request.get("thinking", {})
        if self.reasoning != "optional" and "temperature" in request:
            return "`temperature` is deprecated for this model."
        if is_reasoning and request.get("temperature", 1) != 1:
            return "`temperature` may only be set to 1 when thinking is enabled."
        if "temperature" in request and "top_p" in request:
            return "`temperature` and `top_p` cannot both be specified for this model."
        if thinking.get("type") == "enabled" and not 1024 <= thinking["budget_tokens"] < self.get_token_limit(request):
            return "`max_tokens` must be greater than `thinking.budget_tokens`."
        accepted_types = {"optional": ["disabled"], "default": ["between_tools"], "always": []}[self.reasoning]
        if thinking and thinking["type"] not in ("enabled", *accepted_types):
            return f'"thinking.type.{thinking["type"]}" is not supported for this model.'
        return None


class Gemini(ProviderMock):
    url = "https://generativelanguage.googleapis.com"
    path = "/v1beta/openai/chat/completions"

    def find_error(self, request, is_reasoning):
        if unknown_fields := request.keys() - STANDARD_FIELDS - {"reasoning_effort"}:
            return f'Invalid JSON payload received. Unknown name "{min(unknown_fields)}": Cannot find field.'
        if self.has_unsupported_role(request):
            return "Developer instruction is not enabled for models/gemma-3-27b-it"
        if self.reasoning == "never" and "reasoning_effort" in request:
            return "Thinking is not enabled for models/gemma-3-27b-it"
        if self.reasoning == "always" and request.get("reasoning_effort") == "none":
            return "Budget 0 is invalid. This model only works in thinking mode."
        return None

    def build_rejection(self, message):
        return 400, {}, [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]

    def build_usage(self, reasoning_tokens):
        return {"total_tokens": 420 + reasoning_tokens}


class OpenRouter(ProviderMock):
    """It ignores the fields that a model does not support."""

    url = "https://openrouter.ai"
    path = "/api/v1/chat/completions"
    reasons_on_probe = False
    reasoning_field = "reasoning"

    def read_reasoning_flag(self, request):
        return request.get("reasoning", {}).get("enabled")

    def find_error(self, request, is_reasoning):
        if self.reasoning == "always" and self.read_reasoning_flag(request) is False:
            return "Reasoning is mandatory for this endpoint and cannot be disabled."
        return None


class Ollama(ProviderMock):
    """It ignores unknown fields, `max_completion_tokens` among them."""

    url = "http://localhost:11434"
    fingerprint = "fp_ollama"
    key_header = None
    token_limit_names = ("max_tokens",)
    reasoning_field = "reasoning"

    def find_error(self, request, is_reasoning):
        return (
            '"model" does not support thinking'
            if self.reasoning == "never" and self.read_reasoning_flag(request)
            else None
        )


class VLLM(ProviderMock):
    url = "http://localhost:8000"
    fingerprint = "vllm-0.35.0-1a2b3c4d"
    key_header = None
    reasoning_field = "reasoning"

    def read_reasoning_flag(self, request):
        return request.get("chat_template_kwargs", {}).get("enable_thinking", super().read_reasoning_flag(request))

    def find_error(self, request, is_reasoning):
        if self.has_unsupported_role(request):
            return "System role not supported"
        if (limit := self.get_token_limit(request)) > self.max_token_limit:
            return f"max_tokens={limit} cannot be greater than max_model_len={self.max_token_limit}."
        if self.reasoning == "always" and request.get("reasoning_effort") == "none":
            return "reasoning_effort='none' is not supported by Harmony."
        return None


class LlamaCpp(ProviderMock):
    url = "http://localhost:8080"
    fingerprint = "b9222-3c585b3"
    key_header = None
    reasoning_field = "reasoning_content"

    def read_reasoning_flag(self, request):
        return request.get("chat_template_kwargs", {}).get("enable_thinking")
