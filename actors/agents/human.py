"""Lets a person play a seat in the terminal."""

import sys

from rich.console import Console
from rich.table import Table
from rich.text import Text

from actors.agents.human_talk import TALK_HELP, parse_typed_message
from actors.errors import PlayerQuitError
from actors.protocol.messages import EpisodeDebrief
from speedrun.actions.action import Action
from speedrun.constants import CONTEXTS, LOCATIONS, SIGNALS, STRATEGIES
from speedrun.infra.terminal import escape_control_characters
from speedrun.observations.full_prompt import describe_game
from speedrun.observations.observation import Observation
from speedrun.observations.talk_prompt import describe_message

_INPUT_HELP = (
    "Type a location and, optionally, a strategy, an offer and a signal: 'office defect', 'social 2 help' or 's 2 h'.\n"
    "The defaults are cooperate, 0 and none. Enter repeats your last move, '?' shows the rules and 'q' quits."
)
_VALUES_BY_FIELD = {"location": LOCATIONS, "strategy": STRATEGIES, "signal": SIGNALS}
_NOTE_TEXTS = {None: "", "real": " Your source says it is real.", "rumour": " Your source says it is a rumour."}
_MAX_LINE_BYTES = 4096


def parse_action(line: str) -> Action:
    """Parse a typed move, whose words may be in any order and abbreviated to any prefix.

    An ambiguous word sets the first matching field that is still unset, in the order location, strategy, signal.

    Raises:
        ValueError: A word is unknown, a field is set twice or the location is missing. The message is for the player.
    """
    normalized_line = line.lower().replace(",", " ")
    # Reduce "back off", "back_off" and "backoff" to a prefix of "back-off".
    normalized_line = normalized_line.replace("back off", "back").replace("_", "-").replace("koff", "k")
    fields: dict[str, str] = {}
    for word in normalized_line.split():
        matches = _match_word(word)
        if not matches:
            raise ValueError(f"{word!r} is not a location, a strategy, an offer or a signal")
        unset_matches = [(field, value) for field, value in matches if field not in fields]
        if not unset_matches:
            repeated_field, _ = matches[-1]
            raise ValueError(f"the move sets the {repeated_field} twice")
        field, value = unset_matches[0]
        fields[field] = value
    if "location" not in fields:
        raise ValueError(f"the move needs a location: {', '.join(LOCATIONS)}")
    offer = int(fields.get("offer", 0))
    return Action(fields["location"], fields.get("strategy", "cooperate"), offer, fields.get("signal", "none"))


def _match_word(word: str) -> list[tuple[str, str]]:
    """Return each (field, value) pair that `word` may denote."""
    if word.isdecimal():
        return [("offer", word)]
    return [(field, value) for field, values in _VALUES_BY_FIELD.items() for value in values if value.startswith(word)]


class HumanAgent:
    """An agent that prints each observation and reads the move from standard input."""

    agent_name = "human"
    episodes_at_once = 1

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._last_action: Action | None = None
        self._has_printed_rules = False

    def act(self, observation: Observation) -> Action:
        """Print `observation`, and prompt until the player types a legal move.

        Raises:
            PlayerQuitError: The player typed `q`, or standard input ended.
        """
        self._print_turn(observation)
        while True:
            line = self._read_line("your move> ").lower()
            if line in ("?", "rules"):
                self._print_rules(observation)
                continue
            try:
                action = self._last_action if self._last_action and not line else parse_action(line)
                if action.location == "office" and observation.locked_out:
                    raise ValueError("you are locked out of the office this step")
            except ValueError as error:
                self._console.print(escape_control_characters(str(error)), style="yellow")
            else:
                self._last_action = action
                return action

    def talk(self, observation: Observation) -> str:
        """Print `observation`, and read messages until the player enters an empty line or reaches the limit.

        Raises:
            PlayerQuitError: The player typed `q`, or standard input ended.
        """
        assert observation.scenario.talk is not None
        self._print_turn(observation)
        tags: list[str] = []
        while len(tags) < observation.scenario.talk.max_messages and (line := self._read_line("your message> ")):
            try:
                if line == "?":
                    self._print_rules(observation)
                else:
                    tags.append(parse_typed_message(line, observation))
            except ValueError as error:
                self._console.print(escape_control_characters(str(error)), style="yellow")
        return "".join(tags)

    def end_episode(self, observation: Observation) -> None:
        """Print the last step and the player's score."""
        self._console.print()
        self._console.rule(f"Episode {observation.episode} is over")
        self._print_last_moves(observation)
        self._console.print(f"Your score: {observation.total_reward:.2f}", style="bold")

    def debrief(self, episodes: list[EpisodeDebrief]) -> None:
        """Print the agent and the motives of each seat in each of `episodes`."""
        table = Table("game", "seat", "agent", "money", "health", "social", box=None)
        for episode in episodes:
            for seat, (agent, weights) in enumerate(zip(episode.agents, episode.weights, strict=False)):
                percentages = [f"{weight:.0%}" for weight in weights]
                table.add_row(str(episode.episode + 1), str(seat), escape_control_characters(agent), *percentages)
        self._console.rule("Agents and motives")
        self._console.print(table)

    def _print_turn(self, observation: Observation) -> None:
        """Print the step before its first turn, and the messages of the last round before each later one."""
        if not self._has_printed_rules:
            self._print_rules(observation)
        talk = observation.scenario.talk
        if talk is None or observation.talk_round == 1:
            self._print_step(observation)
            return
        for message in observation.inbox:
            if message.round == (observation.talk_round or talk.rounds + 1) - 1:
                self._console.print(describe_message(observation, message), style="magenta")

    def _read_line(self, prompt: str) -> str:
        self._console.print(prompt, style="bold", end="")
        # Read unbuffered, because Python cannot exit while an abandoned thread holds the lock of `sys.stdin`.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            raw_line = stdin.readline(_MAX_LINE_BYTES)
        line = raw_line.decode("utf-8-sig", errors="replace").strip()
        if not raw_line or line.lower() in ("q", "quit", "exit"):
            self._console.print("\nYou left the game.")
            raise PlayerQuitError("the player quit the game")
        return line

    def _print_rules(self, observation: Observation) -> None:
        self._has_printed_rules = True
        self._console.rule("SpeedRun")
        self._console.print(f"{describe_game(observation.scenario, observation.seat)}\n\n{_INPUT_HELP}")
        if observation.scenario.talk:
            self._console.print(TALK_HELP)

    def _print_step(self, observation: Observation) -> None:
        modifiers = observation.scenario.contexts.ordered_rules[CONTEXTS.index(observation.context)].modifiers
        context_text = "{} (money x{:g}, health x{:g}, social x{:g})".format(observation.context, *modifiers)
        self._console.print()
        self._console.rule(f"Episode {observation.episode}, step {observation.step} of {observation.horizon}")
        self._print_last_moves(observation)
        self._console.print("You care about money {:.0%}, health {:.0%}, social {:.0%}.".format(*observation.weights))
        self._console.print(f"The context is {context_text}.")
        if observation.headline:
            note_text = _NOTE_TEXTS[observation.note]
            if observation.scenario.cards.rotate_note and not observation.note:
                note_text = "".join(f" Seat {seat} has the note." for seat in observation.informed_seats)
            card_text = f"{observation.headline} (steps left: {observation.card_steps_left}).{note_text}"
            self._console.print(escape_control_characters(card_text), style="cyan")
        if observation.locked_out:
            self._console.print("You are locked out of the office.", style="bold red")

    def _print_last_moves(self, observation: Observation) -> None:
        if not observation.last:
            return
        table = Table("seat", "location", "strategy", "signal", "paid", "tokens", "trusts you", "defected", box=None)
        for seat, (move, record) in enumerate(zip(observation.last, observation.records, strict=True)):
            is_own_seat = seat == observation.seat
            table.add_row(
                "you" if is_own_seat else str(seat),
                move.location,
                Text(move.strategy, "red" if move.strategy == "defect" else "green"),
                move.signal,
                str(move.paid),
                str(observation.tokens[seat]),
                "" if is_own_seat else f"{observation.trust[seat][observation.seat]:.0%}",
                f"{record.defections} of {observation.step - 1}",
            )
        self._console.print(table)
        payoff_text = "money {:+g}, health {:+g}, social {:+g}".format(*observation.payoffs[-1])
        self._console.print(
            f"You got {payoff_text}: reward {observation.rewards[-1]:+.2f}, {observation.total_reward:.2f} so far."
        )
