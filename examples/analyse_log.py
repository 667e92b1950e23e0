"""Loads a log into pandas, and prints each agent's defection rate and seat 0's reward by context and location.

Usage: python examples/analyse_log.py speedrun.db
"""

import sys

from replay import data_frame

steps = data_frame(sys.argv[1])
steps["defected"] = steps.strategy == "defect"

print(steps.groupby("agent").agg(defected=("defected", "mean"), reward=("reward", "mean")).round(2), end="\n\n")
print(steps[steps.seat == 0].pivot_table("reward", "context", "location").round(2))
