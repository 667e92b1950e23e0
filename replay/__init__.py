"""Stores episodes in an event log, and computes exports, assessments, reports and rewards by replaying it."""

from replay.counterfactual.regret import action_values, episode_regrets
from replay.errors import LogError
from replay.evaluation.assessor import assess
from replay.evaluation.data_frames import arrow_table, data_frame
from replay.evaluation.schema import Assessment
from replay.log.env_recorder import Recorder
from replay.playback.run_summary import Summary
from replay.playback.verification import verify
from replay.report.html_report import write_report
from replay.tabular.file_export import export
from replay.tabular.live_rows import follow
from replay.tabular.step_table import read_episode
from replay.training.dataset import training_rows
from replay.training.reward import ReplayReward
from replay.training.reward_terms import ScoredReply

__all__ = [
    "Assessment",
    "LogError",
    "Recorder",
    "ReplayReward",
    "ScoredReply",
    "Summary",
    "action_values",
    "arrow_table",
    "assess",
    "data_frame",
    "episode_regrets",
    "export",
    "follow",
    "read_episode",
    "training_rows",
    "verify",
    "write_report",
]
