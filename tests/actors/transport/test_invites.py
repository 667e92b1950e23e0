"""Invites are derived reproducibly from a secret, and errors never reveal them."""

import pytest

from actors import JoinError
from actors.transport.invites import Address, HostKeys, Invite, read_or_create_secret
from speedrun import SpeedRunError

SECRET = bytes(range(32))
TOKEN = "0ab79bac14eafdc98a5dc49d4d96ee35"
INVITE_URL = f"speedrun://example.org:7420/2/7d2f23311290eed437e1c75d3e4d349e698877e8c4766a8bf556197f6a088677/{TOKEN}"


def test_fixed_secret_produces_fixed_invite():
    invite = HostKeys(SECRET).create_invite(Address("example.org", 7420), 2)
    assert str(invite) == INVITE_URL
    assert Invite.parse(f" <{INVITE_URL}>\n") == invite


def test_error_for_truncated_invite_omits_token():
    with pytest.raises(JoinError, match="incomplete or malformed") as error:
        Invite.parse(INVITE_URL[:-1])
    assert TOKEN[:-1] not in str(error.value)


def test_error_for_invalid_secret_file_omits_content(tmp_path):
    secret_path = tmp_path / "secret"
    secret_path.write_text(TOKEN)
    with pytest.raises(SpeedRunError, match="exactly 64 hexadecimal digits") as error:
        read_or_create_secret(secret_path)
    assert TOKEN not in str(error.value)
