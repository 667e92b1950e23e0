"""Parses and formats invites, and derives a host's keys and seat tokens from its secret.

An invite is a URL with everything that a remote agent needs: the address, the host's public key and one seat's token.
"""

import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple, Self

import zmq
from zmq.utils import z85

from actors.errors import JoinError
from actors.transport.sockets import ClockEndpoint
from speedrun.errors import SpeedRunError

INVITE_VARIABLE = "SPEEDRUN_INVITE"
SECRET_BYTES = 32

_CURVE_KEY_BYTES = 32
_TOKEN_BYTES = 16
_MAX_PORT = 65535
_MAX_SECRET_FILE_LENGTH = 1024
# Editors, shells and chat programs add these around a pasted URL.
_ENCLOSING_CHARACTERS = "\ufeff'\"<>"
_ADDRESS_PATTERN = r"(?P<host>\[[0-9a-f:.]+\]|[\w.*-]+)(?::(?P<port>[0-9]{1,5}|\*))?"
_INVITE_REGEX = re.compile(
    rf"speedrun://{_ADDRESS_PATTERN}/(?P<seat>[0-9]{{1,2}})/(?P<key>[0-9a-f]{{64}}|plain)/(?P<token>[0-9a-f]{{32}})",
    re.ASCII,
)


class Address(NamedTuple):
    """A TCP address.

    Attributes:
        host: A host name, an IPv4 address, an IPv6 address in brackets, or `*` for all interfaces.
        port: The port, or 0 if it has not been chosen yet.
    """

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `[tcp://]HOST[:PORT]`. A port that is omitted or `*` becomes 0.

        Raises:
            SpeedRunError: `text` has a different format, or its port exceeds 65535.
        """
        match = re.fullmatch(rf"(?:tcp://)?{_ADDRESS_PATTERN}/?", text.strip(), re.ASCII | re.IGNORECASE)
        port = int(match["port"]) if match and match["port"] not in (None, "*") else 0
        if not match or port > _MAX_PORT:
            raise SpeedRunError(f"{text!r} is not an address; expected HOST or HOST:PORT, as in tcp://127.0.0.1:7420")
        return cls(match["host"].lower(), port)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Invite(NamedTuple):
    """The parts of `speedrun://HOST:PORT/SEAT/KEY/TOKEN`. `str` returns that URL.

    Attributes:
        address: The host's address.
        seat: A label for users. The host determines the seat from `token` alone.
        server_key: The host's public CURVE key in Z85, or None if the connection is not encrypted.
        token: The secret that authorizes one seat.
    """

    address: Address
    seat: int
    server_key: bytes | None
    token: str

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Parse an invite URL, ignoring whitespace, letter case and enclosing quotes.

        Args:
            text: The URL. If it is None or empty, the environment variable `SPEEDRUN_INVITE` is read.

        Raises:
            JoinError: The invite is missing or malformed. The message omits `text`, which may contain a valid token.
        """
        text = text or os.environ.get(INVITE_VARIABLE)
        if not text:
            raise JoinError(f"no invite was provided; pass one as an argument, or set {INVITE_VARIABLE}")
        normalized_text = "".join(text.split()).strip(_ENCLOSING_CHARACTERS).lower()
        match = _INVITE_REGEX.fullmatch(normalized_text)
        if not match or not (match["port"] or "").isdigit() or not 0 < int(match["port"]) <= _MAX_PORT:
            raise JoinError("the invite is incomplete or malformed; expected speedrun://HOST:PORT/SEAT/KEY/TOKEN")
        server_key = None if match["key"] == "plain" else z85.encode(bytes.fromhex(match["key"]))
        return cls(Address(match["host"], int(match["port"])), int(match["seat"]), server_key, match["token"])

    @property
    def endpoint(self) -> ClockEndpoint:
        """The host's TCP endpoint."""
        return ClockEndpoint(f"tcp://{self.address}", self.server_key)

    def __str__(self) -> str:
        key_text = z85.decode(self.server_key).hex() if self.server_key else "plain"
        return f"speedrun://{self.address}/{self.seat}/{key_text}/{self.token}"


class HostKeys:
    """Derives a host's CURVE key pair and seat tokens from one secret with a one-way hash.

    The same secret always produces the same invites, so changing a derivation label invalidates existing invites.

    Attributes:
        secret_key: The private CURVE key in Z85, or None without encryption.
        public_key: The public CURVE key in Z85, or None without encryption.
    """

    def __init__(self, secret: bytes, *, is_encrypted: bool = True) -> None:
        self._secret = secret
        self.secret_key = z85.encode(self._derive_bytes("curve", _CURVE_KEY_BYTES)) if is_encrypted else None
        self.public_key = zmq.curve_public(self.secret_key) if self.secret_key else None

    def _derive_bytes(self, label: str, byte_count: int) -> bytes:
        return hashlib.blake2b(label.encode(), key=self._secret, digest_size=byte_count).digest()

    def derive_token(self, seat: int) -> str:
        """Return the token that authorizes `seat`, in hexadecimal."""
        return self._derive_bytes(f"seat {seat}", _TOKEN_BYTES).hex()

    def create_invite(self, address: Address, seat: int) -> Invite:
        """Return the invite to `seat` of the host at `address`."""
        return Invite(address, seat, self.public_key, self.derive_token(seat))


def read_or_create_secret(path: Path) -> bytes:
    """Return the secret in the file at `path`. If it is missing, create it with a random secret and mode 0600.

    Raises:
        SpeedRunError: The file cannot be read or created, or does not contain `SECRET_BYTES` bytes in hexadecimal.
    """
    try:
        if not path.exists():
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                print(secrets.token_hex(SECRET_BYTES), file=file)
        with path.open(encoding="utf-8-sig") as file:
            secret = bytes.fromhex(file.read(_MAX_SECRET_FILE_LENGTH))
    except OSError as error:
        raise SpeedRunError(f"cannot read or create the secret file {path}: {error.strerror}") from None
    except ValueError:
        secret = b""
    if len(secret) != SECRET_BYTES:
        raise SpeedRunError(
            f"the secret file {path} must contain exactly {2 * SECRET_BYTES} hexadecimal digits. "
            "To generate a secret, pass a path that does not exist to --secret-file"
        )
    return secret
