"""The clock's state for one actor: its connection, its open request and its deadline."""

import math
from dataclasses import dataclass, field

from actors.errors import AbsenceError
from actors.protocol.agent_identity import describe_agent_mismatch
from actors.protocol.messages import DealReply, Hello, PackedView, Welcome
from replay.log.events import PROVIDER_OUTAGE_TEXT, SeatAssignment
from speedrun.engine.answers import Answer
from speedrun.engine.turns import validate_turn_size


@dataclass(eq=False)
class PeerSlot:
    """The position of one seat or of the dealer, which at most one connection occupies at a time.

    All timestamps are values of `time.monotonic`.

    Attributes:
        name: The slot's name in diagnostics and errors, such as "seat 0".
        token: The secret that a `Hello` must contain to claim the slot.
        welcome: The message that starts the current run for a seat. It is None for the dealer.
        is_remote: Whether an untrusted agent occupies the slot through an invite.
        deadline_seconds: The time allowed for each reply.
        wait_seconds: How long the slot may be vacant. It is also the maximum by which reconnections and provider waits
            extend one step.
        max_missed_deadlines: The number of consecutive missed deadlines that ends the run.
        expected_assignment: The only agent that may claim the slot, if the log already records one.
        allows_code_change: Whether the agent's code may differ from that of `expected_assignment`.
        hello: The last accepted `Hello`, or None if the slot has never been occupied.
        routing_id: The ZeroMQ routing id of the current connection, or None while the slot is vacant.
        vacant_since: When the last connection was lost, or when the run began to wait for one.
        assigned_at: When the last `Hello` was accepted.
        is_waiting_for_provider: Whether the deadline is suspended by a `ProviderWait`.
        provider_wait_changed_at: When a `ProviderWait` last changed `is_waiting_for_provider`.
        views: The views of the current batch, which are sent again after a reconnection. A local seat keeps only the
            latest one.
        open_tick: The tick of the unanswered request, or None.
        requested_at: When the last request was opened.
        reply: The accepted response to the last request. It is None while that is open, or if it timed out.
        missed_deadline_count: The number of consecutive missed deadlines.
        notice_count: The number of dropped messages that were reported since the last request.
        large_message_count: The number of large messages that were received since the last request.
    """

    name: str
    token: str
    welcome: Welcome | None = None
    is_remote: bool = False
    deadline_seconds: float = math.inf
    wait_seconds: float = math.inf
    max_missed_deadlines: int = 1
    expected_assignment: SeatAssignment | None = None
    allows_code_change: bool = False

    hello: Hello | None = None
    routing_id: bytes | None = None
    vacant_since: float = math.inf
    assigned_at: float = -math.inf
    is_waiting_for_provider: bool = False
    provider_wait_changed_at: float = -math.inf
    views: list[PackedView] = field(default_factory=list)

    open_tick: int | None = None
    requested_at: float = 0.0
    reply: Answer | DealReply | None = None
    missed_deadline_count: int = 0
    notice_count: int = 0
    large_message_count: int = 0

    def open_request(self, tick: int, now: float) -> None:
        """Start the deadline of `tick`, and reset the per-tick counters."""
        self.open_tick = tick
        self.requested_at = now
        self.reply = None
        self.notice_count = 0
        self.large_message_count = 0

    def validate_answer(self, answer: Answer) -> None:
        """Raise ValueError unless `answer` has the size that the open request needs."""
        view = self.views[-1]
        talk = self.welcome.scenario.talk if self.welcome else None
        if talk and view.round_index < talk.rounds:
            validate_turn_size(answer, view.episodes, talk.max_messages)
        else:
            answer.validate_size(view.episodes)

    def complete_request(self, reply: Answer | DealReply) -> None:
        """Store the response to the open request."""
        self.open_tick = None
        self.reply = reply
        self.missed_deadline_count = 0

    def get_deadline(self) -> float:
        """Return the time at which `handle_timeout` is due.

        A reconnection or the end of a provider wait restarts the deadline, at most `wait_seconds` after the request.
        """
        if self.routing_id is None:
            return max(self.vacant_since, self.requested_at) + self.wait_seconds
        return min(self._get_deadline_start(), self.requested_at + self.wait_seconds) + self.deadline_seconds

    def _get_deadline_start(self) -> float:
        if self.is_waiting_for_provider:
            return math.inf
        return max(self.requested_at, self.assigned_at, self.provider_wait_changed_at)

    def handle_timeout(self) -> None:
        """Close the open request as a missed deadline, provided that the agent had a full deadline.

        Raises:
            AbsenceError: The slot is vacant, the agent did not have a full deadline, or it has missed
                `max_missed_deadlines` consecutive deadlines.
        """
        # These messages are stored in logs and sent in `Stop`. `replay.log.abandonment` requires each to start with
        # the slot's name and a space, and only the one about a provider to contain `PROVIDER_OUTAGE_TEXT`.
        if self.routing_id is None:
            reason = "left and did not come back" if self.hello else "was not taken"
            raise AbsenceError(f"{self.name} {reason} within {self.wait_seconds:g} s")
        if self._get_deadline_start() > self.requested_at + self.wait_seconds:
            is_provider_delay = self.is_waiting_for_provider or self.provider_wait_changed_at > self.assigned_at
            reason = PROVIDER_OUTAGE_TEXT if is_provider_delay else "was still reconnecting"
            raise AbsenceError(
                f"{self.name} {reason} after its deadline of {self.deadline_seconds:g} s and a wait of "
                f"{self.wait_seconds:g} s. The step was not scored: "
                "continue with --resume, or host with a longer --wait"
            )
        self.open_tick = None
        self.missed_deadline_count += 1
        if self.missed_deadline_count >= self.max_missed_deadlines:
            raise AbsenceError(
                f"{self.name} is silent: it missed {self.missed_deadline_count} deadlines of "
                f"{self.deadline_seconds:g} s in a row"
            )

    def get_rejection_reason(self, hello: Hello) -> str | None:
        """Return the reason why the sender of `hello` does not match `expected_assignment`, or None if it does."""
        if self.expected_assignment is None:
            return None
        return describe_agent_mismatch(
            self.name, self.expected_assignment, hello, allow_code_change=self.allows_code_change
        )
