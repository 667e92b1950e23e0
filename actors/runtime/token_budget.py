"""Enforces `--token-budget`, a limit on the LLM tokens that a study's local agents use."""

from collections import Counter
from collections.abc import Sequence

from actors.agents.spec import is_model_agent
from actors.errors import ModelError, TokenBudgetExceededError
from actors.infra.token_meter import TokenMeter
from replay.log.events import SeatAssignment, StepPlayed
from replay.log.reader import Run
from replay.playback.run_summary import REFUSAL_FINISH_REASONS
from replay.playback.verification import verify_run


class TokenBudget:
    """Counts prompt and completion tokens, with equal weight. The counts that remote agents report are ignored.

    A seat has used the larger of what its logged replies report and what its meter has recorded.

    Attributes:
        limit: The maximum number of LLM tokens.
        outside_meter: The meter of the requests that no seat makes, such as those that probe a server.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.outside_meter = TokenMeter()
        self._settled_tokens = 0  # These are in the log, or in the event that ends the current run.
        self._seat_meters: list[TokenMeter] = []
        self._logged_tokens_by_seat: Counter[int] = Counter()
        self._last_step_tokens_by_seat: Counter[int] = Counter()

    @property
    def used_tokens(self) -> int:
        """The number of LLM tokens counted so far."""
        return self._settled_tokens + self._count_unlogged_tokens()

    def add_logged_run(self, run: Run) -> None:
        """Count a run that is already in the log."""
        token_counts = verify_run(run).accumulator.count_llm_tokens()
        seats = run.header.seats
        self._settled_tokens += sum(count for seat, count in zip(seats, token_counts, strict=True) if not seat.remote)
        self._settled_tokens += run.count_unlogged_tokens()

    def start_run(self, seat_count: int) -> list[TokenMeter]:
        """Return a new meter for each seat of the next run."""
        self.outside_meter.token_count = self._count_unlogged_tokens()
        self._seat_meters = [TokenMeter() for _ in range(seat_count)]
        self._logged_tokens_by_seat.clear()
        return self._seat_meters

    def take_unlogged_tokens(self) -> int:
        """Return the billed LLM tokens that no logged reply and no earlier result of this method accounts for."""
        token_count = self._count_unlogged_tokens()
        self._settled_tokens += token_count
        self._logged_tokens_by_seat.clear()
        for meter in (self.outside_meter, *self._seat_meters):
            meter.token_count = 0
        return token_count

    def _count_unlogged_tokens(self) -> int:
        return self.outside_meter.token_count + sum(
            max(meter.token_count - self._logged_tokens_by_seat[seat], 0)
            for seat, meter in enumerate(self._seat_meters)
        )

    def add_step(self, seats: Sequence[SeatAssignment], step: StepPlayed) -> None:
        """Count the answers of one step, and call `update_step_estimate` with them."""
        self.update_step_estimate(seats, step)
        self._logged_tokens_by_seat += self._last_step_tokens_by_seat
        self._settled_tokens += self._last_step_tokens_by_seat.total()

    def update_step_estimate(self, seats: Sequence[SeatAssignment], step: StepPlayed) -> None:
        """Use the token count of one step's answers as the estimate for the next step, without counting it as used.

        Raises:
            ModelError: A model agent's reply has no token counts.
        """
        self._last_step_tokens_by_seat.clear()
        for seat_index, answer in (pair for answers in step.turns for pair in enumerate(answers)):
            seat = seats[seat_index]
            if seat.remote or not answer or not answer.texts:
                continue
            is_model = is_model_agent(seat.source)
            for completion in filter(None, answer.texts):
                # A content filter that rejects the prompt reports no usage.
                must_have_counts = (
                    is_model or completion.latency is not None
                ) and completion.finish_reason not in REFUSAL_FINISH_REASONS
                if must_have_counts and None in (completion.prompt_tokens, completion.completion_tokens):
                    raise ModelError(
                        f"{seat.agent} reports no token counts, so the token budget cannot be enforced; "
                        "omit --token-budget"
                    )
                token_count = (completion.prompt_tokens or 0) + (completion.completion_tokens or 0)
                self._last_step_tokens_by_seat[seat_index] += token_count

    def estimate_remaining_worlds(self, played_world_count: int) -> int:
        """Return how many more worlds fit in the budget at the mean cost of the played ones, which must be positive."""
        return (self.limit - self.used_tokens) * played_world_count // self.used_tokens

    def check_next_step(self, step: int) -> None:
        """Check that step number `step` fits in the budget if it costs as much as the previous step of its batch.

        Raises:
            TokenBudgetExceededError: The step does not fit.
        """
        estimated_tokens = self._last_step_tokens_by_seat.total() if step > 1 else 0
        if self.used_tokens + estimated_tokens > self.limit:
            raise TokenBudgetExceededError(
                f"the token budget of {self.limit:,} LLM tokens is exhausted ({self.used_tokens:,} used)"
            )
