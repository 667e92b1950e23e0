"""Calls a reward function as TRL does."""

from speedrun import Action
from speedrun.constants import LOCATIONS

# One valid reply per location, followed by an invalid one.
REPLIES = [*(Action(location, "cooperate").to_text() for location in LOCATIONS), "pass"]


def score_completions(reward, row, completions=REPLIES):
    """Score `completions` for one training row.

    TRL passes everything by keyword, each column as a list, and further arguments that the reward must ignore.
    """
    count = len(completions)
    columns = {name: [value] * count for name, value in row.items() if name != "prompt"}
    return reward(prompts=[row["prompt"]] * count, completions=completions, trainer_state=None, **columns)
