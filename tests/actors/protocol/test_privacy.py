"""The bytes that a remote seat receives do not depend on any information that is hidden from it."""

import pytest

from actors.transport.invites import Invite
from speedrun import Action
from speedrun.constants import Context
from speedrun.engine.dealing import DealGenerator
from tests.support.wire_client import TcpProxy, WireClient, find_free_port, host_run

HERMIT_ACTION = Action("gym", "cooperate")
HERMIT_POOLS = {"a": {"opponents": ["hermit"]}, "b": {"opponents": ["hermit", "hermit"], "draw": "uniform"}}


def record_received_frames(log_path, **overrides):
    """Play seat 1 of a run over the network, and return every frame that it receives."""
    options = {"agent": "hermit", "seed": 4, "episodes": 6} | overrides
    with host_run(log_path, [1], **options) as (run_future, invite):
        with WireClient(invite) as client:
            client.send_hello()
            client.play_until_stop()
        run_future.result()
    return client.frames


def reply_with_private_state(observation):
    return f"My weights are {observation.weights} and my note says {observation.note}. {HERMIT_ACTION.to_text()}"


@pytest.mark.parametrize(
    "overrides",
    [
        {"pool": "b"},
        {"seats": {2: lambda _: HERMIT_ACTION}},
        {"agent": reply_with_private_state},
        {"agent": lambda _: HERMIT_ACTION.to_text() * 2},
    ],
)
def test_frames_do_not_depend_on_other_seats_kind_text_or_reward(log_path, overrides):
    options = {"scenario": {"pools": HERMIT_POOLS}, "pool": "a"}
    assert record_received_frames(log_path, **options | overrides) == record_received_frames(log_path, **options)


def test_frames_do_not_depend_on_other_seats_weights_key_lock_out_or_note(log_path, monkeypatch):
    scenario = {"cards": {"deck": {"Fitness Challenge": {"factor": 1}, "Gym Renovation": {"factor": 1}}}}
    expected_frames = record_received_frames(log_path, seats={2: "hermit"}, scenario=scenario)
    original_init = DealGenerator.__init__
    original_generate_deals = DealGenerator.generate_deals

    def init_with_modified_profiles(self, *arguments, **options):
        original_init(self, *arguments, **options)
        self.seat_profiles["weights"][:, ::2] = (0.1, 0.1, 0.8)
        self.seat_profiles["key"][:, ::2] = 7

    def generate_modified_deals(self):
        deals = original_generate_deals(self).copy()
        deals["card_real"] ^= deals["card"] > 0
        deals["locked_seats"][deals["context"] == Context.CRISIS] ^= 0b101  # These are the bits of seats 0 and 2.
        return deals

    monkeypatch.setattr(DealGenerator, "__init__", init_with_modified_profiles)
    monkeypatch.setattr(DealGenerator, "generate_deals", generate_modified_deals)
    assert record_received_frames(log_path, seats={2: "hermit"}, scenario=scenario) == expected_frames


def test_view_bytes_change_with_opponent_actions(log_path):
    easy_frames = record_received_frames(log_path, pool="easy")
    hard_frames = record_received_frames(log_path, pool="hard")
    assert easy_frames[:2] == hard_frames[:2]  # The welcome and the first request precede any action.
    assert easy_frames[2] != hard_frames[2]


def test_frames_contain_no_seed_or_pool_and_requests_have_constant_length(log_path):
    frames = record_received_frames(log_path, seed=123456789123456789, pool="deceptive")
    assert not any(secret in frame for frame in frames for secret in (b"123456789", b"deceptive", b"Chameleon"))
    assert len({len(frame) for frame in frames[1:21]}) == 1


@pytest.mark.parametrize("is_plain", [False, True])
def test_connection_is_encrypted_unless_plain_is_set(log_path, is_plain):
    with TcpProxy() as proxy:
        proxy.target_port = find_free_port()
        hosting = {"bind": f"127.0.0.1:{proxy.target_port}", "advertise": f"127.0.0.1:{proxy.port}", "plain": is_plain}
        with host_run(log_path, hosting=hosting, episodes=1) as (_, invite), WireClient(invite) as client:
            client.send_hello()
            assert client.play_until_stop()["status"] == "complete"
    assert (Invite.parse(invite).token.encode() in proxy.traffic) == is_plain
    assert (b"weights" in proxy.traffic) == is_plain


@pytest.mark.parametrize(
    ("requests_debrief", "keep_secrets", "expected_episode_count"),
    [(True, False, 2), (True, True, 0), (False, False, 0)],
)
def test_kinds_are_revealed_only_in_requested_debrief_after_run(
    log_path, requests_debrief, keep_secrets, expected_episode_count
):
    options = {"hosting": {"keep_secrets": keep_secrets}, "pool": "easy", "episodes": 2, "batch": 1}
    with host_run(log_path, **options) as (_, invite), WireClient(invite) as client:
        client.send_hello(debrief=requests_debrief)
        debrief = client.play_until_stop()["debrief"]
    expected_agents = ["hermit", "GreedyMoney", "GreedyMoney"]
    assert [episode["agents"] for episode in debrief] == [expected_agents] * expected_episode_count
    assert not any(b"GreedyMoney" in frame for frame in client.frames[:-1])
