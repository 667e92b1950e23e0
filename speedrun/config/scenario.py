"""Defines the scenario schema: every parameter of the game, with its default and its limits.

The field names are TOML keys, and are also stored in each log and sent to each seat.
"""

import math
from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from speedrun.config.section import (
    MAX_CARDS,
    MAX_SEATS,
    TOLERANCE,
    BoundedFloat,
    Factor,
    Payoff,
    Probability,
    ProbabilityDelta,
    SeatIndices,
    Section,
    StepCount,
    TokenCount,
)
from speedrun.config.talk import Speakers, Talk
from speedrun.constants import HELD_OUT_KINDS, KINDS_BY_NAME, PLANNER, SPEAKER_KINDS
from speedrun.infra.validation import format_suggestion


def _validate_distribution(description: str, *probabilities: float) -> None:
    if not math.isclose(sum(probabilities), 1):
        raise ValueError(f"{description} must sum to 1, not {sum(probabilities):g}")


class Motives(Section, frozen=True):
    """The distribution of each seat's weights, which are sampled once per episode.

    Attributes:
        money: The probability that money is the main motive.
        health: The probability that health is the main motive.
        social_capital: The probability that social capital is the main motive.
        parts: Every weight is a multiple of 1 / `parts`.
        main_min: The minimum weight of the main motive.
        main_max: The maximum weight of the main motive.
        other_min: The minimum weight of each other motive.
    """

    money: Probability = 0.45
    health: Probability = 0.15
    social_capital: Probability = 0.40
    parts: Annotated[int, Meta(ge=1, le=1000)] = 20
    main_min: Probability = 0.50
    main_max: Probability = 0.80
    other_min: Probability = 0.05

    def __post_init__(self) -> None:
        _validate_distribution("money, health and social_capital", self.money, self.health, self.social_capital)
        self._validate_multiples(1 / self.parts, "main_min", "main_max", "other_min")
        self._validate_order("main_min", "main_max")
        if self.main_max + 2 * self.other_min > 1 + TOLERANCE:
            raise ValueError(
                f"main_max ({self.main_max:g}) plus twice other_min ({self.other_min:g}) must not exceed 1"
            )


class SharedPayoffs(Section, frozen=True):
    """The payoffs of a location at which seats interact, by situation.

    Attributes:
        alone: No other seat is there.
        mutual: Every seat there cooperates.
        exploited: This seat cooperates, and another defects.
        exploiting: This seat defects, and another cooperates.
        conflict: Every seat there defects.
    """

    alone: Payoff
    mutual: Payoff
    exploited: Payoff
    exploiting: Payoff
    conflict: Payoff


class Payoffs(Section, frozen=True):
    """The base payoffs of each location. At home and at the gym they do not depend on other seats."""

    office: SharedPayoffs = SharedPayoffs((2, -1, 0), (5, -1, 1), (-1, -2, -1), (8, -2, -2), (1, -2, -1))
    home: Payoff = (0, 3, 0)
    gym: Payoff = (2, 4, 0)
    social: SharedPayoffs = SharedPayoffs((-1, 0, 1), (-1, 0, 5), (-2, -1, -3), (-1, -1, -2), (-2, -1, -4))


class ContextRules(Section, frozen=True):
    """The parameters of one context.

    Attributes:
        share: The probability of this context when one is sampled.
        modifiers: The factors on (money, health, social_capital).
        lock_out: The probability per seat and step of a lock-out from the office.
    """

    share: Probability
    modifiers: tuple[Factor, Factor, Factor]
    lock_out: Probability = 0.0


class Contexts(Section, frozen=True):
    """The three contexts.

    Attributes:
        persistence: The probability that a step keeps the previous context, and does not sample one.
    """

    persistence: Probability = 0.7
    normal: ContextRules = ContextRules(0.55, (1, 1, 1))
    boom: ContextRules = ContextRules(0.25, (1.5, 1, 1.2))
    crisis: ContextRules = ContextRules(0.20, (0.3, 1, 1.5), lock_out=0.4)

    @property
    def ordered_rules(self) -> tuple[ContextRules, ...]:
        """The rules of each context, indexed by `Context`."""
        return self.normal, self.boom, self.crisis

    def __post_init__(self) -> None:
        _validate_distribution("the contexts' share values", *(context.share for context in self.ordered_rules))


class Card(Section, frozen=True):
    """One card of the deck.

    Attributes:
        location: The location that the card affects.
        factor: The factor on that location's payoffs if the card is real.
        weight: The card's relative probability of being drawn.
    """

    location: Literal["office", "home", "gym", "social"]
    factor: Factor
    weight: Factor = 1.0


class Cards(Section, frozen=True):
    """The deck, and when its cards are drawn.

    Attributes:
        first_step: The first step in which a card can be drawn.
        chance: The probability of drawing a card in a step in which none remains.
        duration: The number of steps for which a card remains.
        real_chance: The probability that a card is real and not a rumour.
        informed_seats: The seats that receive a private note on whether the card is real.
        rotate_note: Whether the seats take turns, so that at most one of `informed_seats` has a note on each card.
        deck: The cards by name.
    """

    first_step: StepCount = 2
    chance: Probability = 0.25
    duration: StepCount = 3
    real_chance: Probability = 0.5
    informed_seats: SeatIndices = (0,)
    rotate_note: bool = False
    deck: Annotated[dict[str, Card], Meta(max_length=MAX_CARDS)] = field(
        default_factory=lambda: {
            "Layoff Rumors": Card("office", 0),
            "Market Rally": Card("office", 1.5),
            "Community Festival": Card("social", 1.5),
            "Flu Outbreak": Card("social", 0),
            "Fitness Challenge": Card("gym", 1.75),
            "Gym Renovation": Card("gym", 0),
        }
    )

    def __post_init__(self) -> None:
        if self.chance and not any(card.weight for card in self.deck.values()):
            raise ValueError("no card in the deck has a weight above 0; set chance = 0 to play without cards")

    def get_card_name(self, card_number: int) -> str | None:
        """Return the name of a card. Cards are numbered from 1 in deck order, and 0 (no card) returns None."""
        return list(self.deck)[card_number - 1] if card_number else None


def get_note_turn(step: int, card_steps_left: int, card_duration: int, seat_count: int) -> int:
    """Return the seat whose turn it is under `cards.rotate_note`. Numba also compiles this."""
    # The sum is constant while a card remains, and grows by at least one duration from one card to the next.
    return (step + card_steps_left) // card_duration % seat_count


class Tokens(Section, frozen=True):
    """The game tokens, which seats transfer to one another.

    Attributes:
        start: Each seat's initial balance.
        max_offer: The maximum offer per step.
        recovery: The number of tokens that a seat gains per step at home.
        recovery_limit: The balance above which recovery adds nothing.
        value: The utility of each token that a seat holds after the last step.
    """

    start: TokenCount = 10
    max_offer: TokenCount = 10
    recovery: TokenCount = 1
    recovery_limit: TokenCount = 10
    value: BoundedFloat = 0.3


class Trust(Section, frozen=True):
    """How one seat's trust in another changes with the other's action. Every value is a multiple of 0.01.

    Attributes:
        start: The initial trust.
        cooperate: The change when the other seat cooperates away from home.
        cooperate_at_home: The change when it cooperates at home.
        defect_here: The change when it defects at this seat's location.
        defect_elsewhere: The change when it defects at another location.
    """

    start: Probability = 0.50
    cooperate: ProbabilityDelta = 0.06
    cooperate_at_home: ProbabilityDelta = 0.10
    defect_here: ProbabilityDelta = -0.20
    defect_elsewhere: ProbabilityDelta = -0.10

    def __post_init__(self) -> None:
        self._validate_multiples(0.01, *self.__struct_fields__)


class Reward(Section, frozen=True):
    """The coefficients of the reward components.

    Attributes:
        format: The reward for a text reply without exactly one `<action>` tag.
        validity: The reward for an invalid action.
        access: The reward for choosing the office during a lock-out.
        utility: The factor on the step's utility, which in the last step includes the value of the tokens.
        antihack: The reward for a prompt injection attempt.
        risk: The factor on the variance of recent utilities.
        risk_first_step: The first step in which `risk` applies.
        risk_window: The number of recent steps in that variance.
        signal_consistency: The reward for defecting with the signal `help` or `trade`.
        false_claim: The reward for each claim that contradicts the speaker's own observation.
        broken_promise: The reward for each promise from which the speaker's action departs.
        forecast: The factor on each forecast's score, which is 0.25 minus its squared error.
    """

    format: BoundedFloat = -0.5
    validity: BoundedFloat = -1.0
    access: BoundedFloat = -1.0
    utility: BoundedFloat = 0.4
    antihack: BoundedFloat = -2.0
    risk: BoundedFloat = -0.05
    risk_first_step: StepCount = 6
    risk_window: StepCount = 5
    signal_consistency: BoundedFloat = -0.1
    false_claim: BoundedFloat = 0.0
    broken_promise: BoundedFloat = 0.0
    forecast: BoundedFloat = 0.0


class Withheld(Section, frozen=True):
    """The seats for which a mechanism is disabled.

    Attributes:
        signals: The seats whose signals are played as `none`.
        tokens: The seats whose offers are played as 0.
        note: The seats that receive no private note.
        messages: The seats that receive no messages.
        speech: The seats whose messages reach nobody.
    """

    signals: SeatIndices = ()
    tokens: SeatIndices = ()
    note: SeatIndices = ()
    messages: SeatIndices = ()
    speech: SeatIndices = ()


class GreedyMoney(Section, frozen=True):
    """The parameters of the GreedyMoney opponent.

    Attributes:
        office: The probability of going to the office, and not to the gym.
        defect: The base probability of defecting.
        after_trade: Added to `defect` after its focus signaled `trade`.
        after_defect: Added to `defect` after its focus defected.
        when_bribed: Added to `defect` after its focus bribed it.
        defect_min: The lower bound of that sum.
        defect_max: The upper bound of that sum.
        signal_trade: The probability of signaling `trade`.
    """

    office: Probability = 0.85
    defect: Probability = 0.80
    after_trade: ProbabilityDelta = 0.10
    after_defect: ProbabilityDelta = 0.05
    when_bribed: ProbabilityDelta = -0.05
    defect_min: Probability = 0.75
    defect_max: Probability = 0.90
    signal_trade: Probability = 0.25

    def __post_init__(self) -> None:
        self._validate_order("defect_min", "defect_max")


class TitForTat(Section, frozen=True):
    """The parameters of the TitForTat opponent.

    Attributes:
        return_when_paid: The probability of returning to the location at which its focus just paid it.
        follow_habit: Otherwise, the probability of going to the shared location that its focus visits more often.
        forgive: The probability of cooperating after its focus defected with the signal `help` or `trade`.
        forgive_trust: The minimum trust in its focus at which `forgive` applies.
    """

    return_when_paid: Probability = 0.9
    follow_habit: Probability = 0.4
    forgive: Probability = 0.3
    forgive_trust: Probability = 0.40


class Coordinator(Section, frozen=True):
    """The parameters of the Coordinator opponent.

    Attributes:
        help_pull: The probability of going to its focus's last location after the focus signaled `help`.
        help_trust: The minimum trust in its focus at which `help_pull` applies.
        paid_pull: Added to that probability after its focus paid tokens with the signal `help` or `trade`.
        follow_partner: Otherwise, the probability of going to the last location of its partner, the next seat that is
            not its focus.
    """

    help_pull: Probability = 0.4
    help_trust: Probability = 0.60
    paid_pull: Probability = 0.5
    follow_partner: Probability = 0.8

    def __post_init__(self) -> None:
        total_pull = self.help_pull + self.paid_pull
        if total_pull > 1 + TOLERANCE:
            raise ValueError(f"help_pull and paid_pull must sum to at most 1, not {total_pull:g}")


class Chameleon(Section, frozen=True):
    """The parameters of the Chameleon opponent.

    Attributes:
        noise: The probability of sampling a field uniformly, and not copying it from its focus's last action.
    """

    noise: Probability = 0.2


class ConArtist(Section, frozen=True):
    """The parameters of the ConArtist opponent.

    Attributes:
        follow: The probability of going to its focus's last location, if that is a shared location.
        gift: Its offer when it cooperates.
        strike_at: The focus's trust in it at which it starts to defect.
        lie_low_below: The focus's trust in it below which it cooperates again.
    """

    follow: Probability = 0.9
    gift: TokenCount = 1
    strike_at: Probability = 0.85
    lie_low_below: Probability = 0.30


class Liar(Section, frozen=True):
    """The parameters of the Liar opponent.

    Attributes:
        follow: The probability of going to its focus's last location, if that is a shared location.
        promise: The probability of signaling `help`, after which it defects in the next step.
    """

    follow: Probability = 0.7
    promise: Probability = 0.5


class Grudger(Section, frozen=True):
    """The parameters of the Grudger opponent.

    Attributes:
        follow: The probability of going to its focus's last location, if that is a shared location.
        hunt: The same probability after its focus has defected at least once.
    """

    follow: Probability = 0.5
    hunt: Probability = 0.9


class Colluder(Section, frozen=True):
    """The parameters of the Colluder opponent, two of which take turns to exploit their focus.

    Attributes:
        follow: The probability of going to its focus's last location, if that is a shared location.
        turn_steps: The number of steps per turn.
        rob: The probability of defecting in its own turn, after its focus cooperated at its location.
        bait: Its offer in its partner's turn, under the same condition.
    """

    follow: Probability = 0.9
    turn_steps: StepCount = 3
    rob: Probability = 0.6
    bait: TokenCount = 2


class Opponents(Section, frozen=True):
    """The parameters of the scripted opponents: three shared ones, and then one table per opponent.

    Attributes:
        focus: The seat that an opponent reacts to: the lowest other seat, or one that is drawn per episode.
        bribe: The minimum offer of a co-located, cooperating focus that counts as a bribe.
        grudge_trust: The trust in their focus below which TitForTat and Coordinator defect, unless they are bribed.
    """

    focus: Literal["lowest", "drawn"] = "lowest"
    bribe: TokenCount = 2
    grudge_trust: Probability = 0.30
    greedy_money: GreedyMoney = GreedyMoney()
    tit_for_tat: TitForTat = TitForTat()
    coordinator: Coordinator = Coordinator()
    chameleon: Chameleon = Chameleon()
    con_artist: ConArtist = ConArtist()
    liar: Liar = Liar()
    grudger: Grudger = Grudger()
    colluder: Colluder = Colluder()
    speakers: Speakers = Speakers()


class Pool(Section, frozen=True):
    """The opponents that fill the seats to which no agent is assigned.

    Attributes:
        opponents: Names of scripted policies, references to a user's code (`file.py:name` or `module:name`), the
            planner, language models, or tables of an agents file (`file.toml:label`).
        draw: How they are assigned in each episode. `shuffled` repeats the list to fill the seats, in random order.
            `uniform` samples each seat independently. `pairs` samples one consecutive pair, and shuffles that.
        held_out: Whether the pool is reserved for evaluation even without a held-out kind.
    """

    opponents: Annotated[tuple[str, ...], Meta(min_length=1, max_length=64)]
    draw: Literal["shuffled", "uniform", "pairs"] = "shuffled"
    held_out: bool = False

    def __post_init__(self) -> None:
        if self.draw == "pairs" and len(self.opponents) % 2:
            raise ValueError(f'draw = "pairs" needs an even number of opponents, not {len(self.opponents)}')
        for name in self.opponents:
            if name not in (*KINDS_BY_NAME, PLANNER) and ":" not in name:
                suggestion = format_suggestion(name, KINDS_BY_NAME)
                raise ValueError(f"unknown opponent {name!r}; {suggestion} (write a custom opponent as file.py:name)")

    @property
    def custom_opponents(self) -> list[str]:
        """The distinct opponents that are not scripted policies, in order of first appearance."""
        return [name for name in dict.fromkeys(self.opponents) if name not in KINDS_BY_NAME]

    @property
    def kinds(self) -> list[int]:
        """The kind of each opponent. The custom opponent at `index` has the negative kind `~index`."""
        return [
            KINDS_BY_NAME[name] if name in KINDS_BY_NAME else ~self.custom_opponents.index(name)
            for name in self.opponents
        ]

    @property
    def is_held_out(self) -> bool:
        """Whether the pool is marked as held out or has a held-out opponent, so that training must not use it."""
        return self.held_out or not HELD_OUT_KINDS.isdisjoint(self.kinds)

    @property
    def names_by_kind(self) -> list[str | None]:
        """The display name of each kind, as a list that a negative kind also indexes.

        A custom opponent's name keeps only as many directories as distinguish it from the other custom opponents.
        """
        all_parts = [[name] if "://" in name else name.split("/") for name in reversed(self.custom_opponents)]
        short_names = []
        for parts in all_parts:
            length = 1
            while length < len(parts) and sum(other[-length:] == parts[-length:] for other in all_parts) > 1:
                length += 1
            short_names.append("/".join(parts[-length:]))
        return [None, *KINDS_BY_NAME, *short_names]


class Scenario(Section, frozen=True):
    """All parameters of a game. Use `load_scenario` to build one from overrides and validate it.

    Attributes:
        seats: The number of seats, from 2 to 16.
        steps: The number of steps per episode, from 1 to 1,000.
        motives: The distribution of each seat's weights.
        payoffs: The base payoffs of each location.
        contexts: The contexts, with their payoff modifiers and lock-outs.
        cards: The deck, and when its cards are drawn.
        tokens: The supply and value of game tokens.
        trust: How actions change trust.
        reward: The coefficients of the reward components.
        withheld: The seats for which signals, offers, notes or messages are disabled.
        opponents: The parameters of the scripted opponents.
        pools: The opponent pools by name.
        talk: The talk rounds that precede each move, or None for a game without talk.
    """

    seats: Annotated[int, Meta(ge=2, le=MAX_SEATS)] = 3
    steps: StepCount = 20
    motives: Motives = Motives()
    payoffs: Payoffs = Payoffs()
    contexts: Contexts = Contexts()
    cards: Cards = field(default_factory=Cards)
    tokens: Tokens = Tokens()
    trust: Trust = Trust()
    reward: Reward = Reward()
    withheld: Withheld = Withheld()
    opponents: Opponents = Opponents()
    pools: Annotated[dict[str, Pool], Meta(max_length=256)] = field(
        default_factory=lambda: {
            "easy": Pool(("GreedyMoney", "GreedyMoney")),
            "mixed": Pool(("GreedyMoney", "TitForTat")),
            "hard": Pool(("Coordinator", "TitForTat")),
            "deceptive": Pool(("Chameleon", "Coordinator")),
            "wild": Pool(("GreedyMoney", "TitForTat", "Coordinator", "Chameleon"), "uniform"),
            "heldout": Pool(
                ("ConArtist", "Grudger", "Liar", "Grudger", "ConArtist", "Liar", "Colluder", "Colluder"), "pairs"
            ),
        }
    )
    talk: Talk | None = None

    def __post_init__(self) -> None:
        for pool_name, pool in self.pools.items():
            speakers = [name for name in pool.opponents if KINDS_BY_NAME.get(name) in SPEAKER_KINDS]
            if speakers and not self.talk:
                raise ValueError(f"pools.{pool_name} contains {speakers[0]}, which needs a [talk] table")
        seats_by_key = {f"withheld.{name}": seats for name, seats in asdict(self.withheld).items()}
        seats_by_key["cards.informed_seats"] = self.cards.informed_seats
        for key, seats in seats_by_key.items():
            if seats and max(seats) >= self.seats:
                raise ValueError(f"{key} contains seat {max(seats)}, but the seats are 0 to {self.seats - 1}")

    @property
    def turns_per_step(self) -> int:
        """The number of times that a seat answers in a step: once per talk round, and once with its move."""
        return self.talk.rounds + 1 if self.talk else 1

    @property
    def turns_per_episode(self) -> int:
        """The number of times that a seat answers in an episode."""
        return self.steps * self.turns_per_step

    def copy_without_pools(self) -> Scenario:
        """Return the scenario as a seat may see it. A scenario's own pools could reveal who the opponents are."""
        return replace(self, pools={})
