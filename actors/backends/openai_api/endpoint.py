"""An `openai:` agent's URL, and the credentials that this URL may receive."""

import contextlib
import ipaddress
import json
import os
import re
from collections.abc import Mapping

import httpx2

from actors.backends.openai_api.providers import AZURE, OPENAI, find_provider_by_host
from speedrun.errors import AgentError

_OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_ACCOUNT_VARIABLES_BY_HEADER = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_JWT_PREFIX = "eyJ"
_MIN_SECRET_LENGTH = 12


class ApiEndpoint:
    """A server's URL and the credentials that are sent to it.

    Attributes:
        provider: The provider that the URL's host identifies.
        base_url: The URL to which `/chat/completions` is appended.
        headers: The headers that authenticate a request. They are empty if there is no key.
    """

    def __init__(self, address: str, key_variables: Mapping[str, str]) -> None:
        """Validate the URL, and read its API key from the environment.

        Args:
            address: The server's URL. Without a path, the provider's default path is used.
            key_variables: Maps a host, with its port if the URL has one, to the environment variable of its key.

        Raises:
            AgentError: `address` is invalid or may contain a secret, or the variable for its host is unset or invalid.
        """
        url = _parse_url(address)
        if url is None:
            raise AgentError("the URL of the openai: agent is invalid; expected a URL like http://localhost:8000/v1")
        if url.userinfo or url.query or url.fragment:
            raise AgentError(
                "the URL of an openai: agent is logged, so it must not contain a password, query or fragment; put the "
                "key in an environment variable, and pass its name with --api-key-env HOST=VARIABLE"
            )
        self.provider = find_provider_by_host(url.host)
        has_path = bool(url.path.strip("/"))
        path = url.path.rstrip("/").removesuffix("/chat/completions") if has_path else self.provider.default_path
        self.base_url = url.copy_with(path=path)
        self._host = url.netloc.decode()
        self._key_variable = self._choose_key_variable(key_variables)
        self._key = _read_header_value(self._key_variable) if self._key_variable else ""
        self.headers = self._build_headers()

    @property
    def is_loopback(self) -> bool:
        """Whether the host is this machine."""
        with contextlib.suppress(ValueError):
            address = ipaddress.ip_address(self.base_url.host)
            return address.is_loopback or address.is_unspecified  # Servers print 0.0.0.0 as their address.
        return f".{self.base_url.host.removesuffix('.')}".endswith(".localhost")

    def redact_key(self, text: str) -> str:
        """Replace the API key in `text` with "[key]".

        Errors are logged, and a server may quote an invalid key in its error, possibly with JSON escapes.
        """
        if self._key:
            escaped_key = json.dumps(self._key)[1:-1]
            for spelling in (escaped_key.replace("/", r"\/"), escaped_key, self._key):
                text = text.replace(spelling, "[key]")
        return text

    def redact_reply(self, text: str) -> str:
        """Redact the API key in a model's reply, unless it is a short placeholder, such as "none", and so no secret."""
        return self.redact_key(text) if len(self._key) >= _MIN_SECRET_LENGTH else text

    def describe_key_source(self) -> str:
        """Return a note for an authentication error: which variable supplied the key, or how to supply one."""
        if self._key:
            return f"the key came from {self._key_variable}"
        if self._key_variable:
            return f"no key was sent: set {self._key_variable}"
        return f"no key was sent: pass the name of its environment variable with --api-key-env {self._host}=VARIABLE"

    def _choose_key_variable(self, key_variables: Mapping[str, str]) -> str | None:
        """Return the variable whose key this URL may receive: an explicit one, `OPENAI_API_KEY`, or None."""
        for host, variable in key_variables.items():
            if self._has_origin(host if "://" in host else f"{self.base_url.scheme}://{host}"):
                if not os.environ.get(variable, "").strip():
                    # The message omits the name, because it may be a key that was passed by mistake.
                    raise AgentError(
                        f"the environment variable that api_key_env names for {self._host} is unset or empty; "
                        "pass the variable's name, not the key"
                    )
                return variable
        is_openai = self.provider is OPENAI and self.base_url.scheme == "https"
        if is_openai or self._has_origin(os.environ.get("OPENAI_BASE_URL", "")):
            return _OPENAI_KEY_VARIABLE
        return None

    def _has_origin(self, address: str) -> bool:
        url = _parse_url(address.strip())
        return url is not None and (url.scheme, url.netloc) == (self.base_url.scheme, self.base_url.netloc)

    def _build_headers(self) -> dict[str, str]:
        if not self._key:
            return {}
        # Azure expects an API key in the `api-key` header, and a Microsoft Entra token as a bearer token.
        if self.provider is AZURE and not self._key.startswith(_JWT_PREFIX):
            return {"api-key": self._key}
        headers = {"Authorization": f"Bearer {self._key}"}
        if self._key_variable == _OPENAI_KEY_VARIABLE:
            for header, variable in _ACCOUNT_VARIABLES_BY_HEADER.items():
                if value := _read_header_value(variable):
                    headers[header] = value
        return headers


def _parse_url(address: str) -> httpx2.URL | None:
    try:
        url = httpx2.URL(address)
        return url if url.host and (url.port or 0) < 2**16 else None
    except httpx2.InvalidURL, ValueError:
        return None


def _read_header_value(variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not re.fullmatch("[!-~]*", value):
        raise AgentError(f"{variable} must contain only printable ASCII characters without spaces")
    return value
