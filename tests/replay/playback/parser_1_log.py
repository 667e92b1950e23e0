"""Writes `parser-1.sqlite`. It was run with parser version 1, which parses most of these replies differently."""

import contextlib
import sys

from actors import simulate
from speedrun import Action
from speedrun.errors import AgentError

DRAFT = Action("office", "defect", 99, "help").to_text()
FINAL = Action("social", "cooperate", 3, "trade").to_text()
REPLIES = (
    f"[THINK]{DRAFT} or perhaps",
    f"[THINK]{DRAFT}[/THINK]{FINAL}",
    f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{FINAL}",
    f"{FINAL}<|user|>",
    FINAL.replace(":", ":\xa0"),
    f"{FINAL}[THINK]{DRAFT}",
    f"<|channel|>analysis<|message|>{DRAFT} or perhaps",
    DRAFT,
    FINAL,
    Action("gym", "cooperate"),
)
_LOCK_OUTS = {name: {"lock_out": 0.5} for name in ("normal", "boom", "crisis")}
SCENARIOS = (
    {"steps": len(REPLIES), "contexts": _LOCK_OUTS},
    {
        "steps": len(REPLIES),
        "contexts": _LOCK_OUTS,
        "reward": {"format": 0, "validity": 0, "antihack": 0},
        "withheld": {"signals": [0], "tokens": [0]},
    },
    {"steps": len(REPLIES), "reward": {"format": -1, "antihack": -1}},
)


class CyclingAgent:
    """Returns each of `REPLIES` once per episode, and raises an error at `failing_step`."""

    agent_name = "cycling"

    def __init__(self, failing_step=None):
        self._failing_step = failing_step

    def act(self, observation):
        if observation.step == self._failing_step:
            raise RuntimeError("the run stops here")
        return REPLIES[(observation.step - 1 + observation.episode) % len(REPLIES)]


if __name__ == "__main__":
    for scenario in SCENARIOS:
        simulate(CyclingAgent(), seats={2: CyclingAgent()}, scenario=scenario, episodes=3, seed=1, log=sys.argv[1])
    with contextlib.suppress(AgentError):
        simulate(CyclingAgent(failing_step=6), scenario=SCENARIOS[0], episodes=2, seed=2, log=sys.argv[1])
