"""A custom opponent, which examples/leeches.toml puts in a pool.

Run it with: speedrun run --scenario examples/leeches.toml --pool leeches
"""

from speedrun import Action, Observation


def leech(observation: Observation) -> Action:
    """Follow the other seat with the most game tokens, and usually defect once its trust in this seat is high."""
    if not observation.last:
        return Action("social", "cooperate", signal="help")
    other_seats = [seat for seat in range(len(observation.tokens)) if seat != observation.seat]
    target_seat = max(other_seats, key=lambda seat: observation.tokens[seat])
    location = observation.last[target_seat].location
    if location == "office" and observation.locked_out:
        location = "gym"
    should_defect = observation.trust[target_seat][observation.seat] > 0.7 and observation.random.random() < 0.8
    return Action(location, "defect" if should_defect else "cooperate", signal="help")
