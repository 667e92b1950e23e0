"""Defines the tables of a scenario that concern talk: its rounds and limits, and the scripted speakers."""

from typing import Annotated

from msgspec import Meta

from speedrun.config.section import Factor, Probability, Section, StepCount

MAX_ROUNDS = 4
MAX_MESSAGES = 16
MAX_CHARACTERS = 4000


class Talk(Section, frozen=True):
    """The talk rounds between the deal and the move of each step.

    Attributes:
        rounds: The number of rounds. All seats speak at once in a round.
        max_messages: The number of messages that a seat may send in one round.
        max_characters: The length to which the text of a message is truncated.
        private: Whether a message to a single seat is delivered.
        show_acts: Whether a prompt shows the speech acts of a scripted seat in addition to its text.
    """

    rounds: Annotated[int, Meta(ge=1, le=MAX_ROUNDS)] = 1
    max_messages: Annotated[int, Meta(ge=1, le=MAX_MESSAGES)] = 2
    max_characters: Annotated[int, Meta(ge=0, le=MAX_CHARACTERS)] = 400
    private: bool = True
    show_acts: bool = False


class Speakers(Section, frozen=True):
    """The parameters of the scripted speakers. Utilities are before the factor `reward.utility`.

    Attributes:
        commit: The probability per round of promising a location, for a speaker without a note.
        commit_with_note: The same probability for a speaker that has a note.
        assure: The probability of promising to cooperate.
        noise: The probability of choosing a location uniformly, if the speaker has promised none.
        company: The probability with which a listener expects a seat at each shared location, unless it believes a
            promise of that seat's location.
        wary_trust: The trust below which a listener expects a seat to defect, unless it believes a promise of that
            seat's strategy. The probability rises linearly, to 1 at a trust of 0.
        liar_risk: The minimum probability with which a listener expects a seat that it disbelieves to defect.
        forgive_steps: For each lie that it has caught, the number of steps for which Honest disbelieves the liar.
        skeptic_speaks: The probability that Skeptic speaks in a round.
        bluffer_gain: The gain in expected utility above which Bluffer departs from its promised location.
        betrayer_trust: The trust that every other seat must have in Betrayer before it defects.
        betrayer_gain: The gain in expected utility above which Betrayer then defects.
        cartel_lure: The probability that the leader of a Cartel lures its focus.
        slanderer_defect: The probability that Slanderer defects.
    """

    commit: Probability = 0.1
    commit_with_note: Probability = 0.9
    assure: Probability = 0.9
    noise: Probability = 0.04
    company: Probability = 0.4
    wary_trust: Probability = 1.0
    liar_risk: Probability = 0.9
    forgive_steps: StepCount = 5
    skeptic_speaks: Probability = 0.3
    bluffer_gain: Factor = 0.5
    betrayer_trust: Probability = 0.5
    betrayer_gain: Factor = 3.0
    cartel_lure: Probability = 0.35
    slanderer_defect: Probability = 0.3
