"""Selects the access token of a job, which must stay valid until the job's last upload.

A job cannot renew an OAuth token. The Hub may rotate the refresh token at each use, so a job that shared it with this
machine would invalidate the user's login, or lose its own.
"""

import configparser
import contextlib
import time
from datetime import datetime

from huggingface_hub import HfApi, constants, get_token
from huggingface_hub.errors import LocalTokenNotFoundError

from speedrun.errors import SpeedRunError

_SECONDS_PER_HOUR = 3600
_START_MARGIN_SECONDS = _SECONDS_PER_HOUR  # A job waits for its hardware before it starts.
# These identify the tokens of a login in a browser and of an OIDC exchange, which always expire.
_TEMPORARY_TOKEN_PREFIXES = ("hf_oauth_", "hf_jwt_")
_CORRECTION = "Create a user access token with write permission in the Hub's settings, and export it as HF_TOKEN."


def get_job_token(api: HfApi, timeout_seconds: int) -> str:
    """Return the user's access token, which the Hub client refreshes first if it is about to expire.

    Raises:
        LocalTokenNotFoundError: The user has no token.
        SpeedRunError: The token may expire before a job of `timeout_seconds` ends.
    """
    token: str | None = get_token()
    if not token:
        raise LocalTokenNotFoundError
    expiration_time = _request_expiration_time(api) or _read_stored_expiration_time(token)
    if expiration_time is None:
        if token.startswith(_TEMPORARY_TOKEN_PREFIXES):
            raise SpeedRunError(
                "the Hugging Face access token is temporary and its expiration time is unknown, so the job could lose "
                f"its results. {_CORRECTION}"
            )
        return token
    remaining_seconds = expiration_time - time.time()
    required_seconds = timeout_seconds + _START_MARGIN_SECONDS
    if remaining_seconds < required_seconds:
        raise SpeedRunError(
            f"the Hugging Face access token expires in {remaining_seconds / _SECONDS_PER_HOUR:.1f} h, but the job "
            f"needs it for up to {required_seconds / _SECONDS_PER_HOUR:.1f} h (--timeout plus the time to start). "
            f"{_CORRECTION} Alternatively, lower --timeout."
        )
    return token


def _request_expiration_time(api: HfApi) -> float | None:
    """Return the Unix time at which the user's token expires, if the Hub reports one."""
    expires_at = api.whoami(cache=True).get("auth", {}).get("expiresAt")
    return datetime.fromisoformat(expires_at).timestamp() if expires_at else None


def _read_stored_expiration_time(token: str) -> float | None:
    """Return the Unix time at which `token` expires, if `hf auth login` has stored one."""
    logins = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, ValueError):  # The Hub client also ignores a damaged file.
        logins.read(constants.HF_STORED_TOKENS_PATH, encoding="utf-8")
        for login in logins.values():
            if login.get("hf_token") == token:
                return login.getfloat("expires_at", fallback=None)
    return None
