"""Tests the conversion of logs and assessments to Arrow tables and pandas data frames."""

import inspect
from typing import get_args

import pytest

from replay import Assessment, arrow_table, assess, data_frame
from replay.evaluation.data_frames import AssessOptions, TableName
from speedrun import SpeedRunError
from tests.support.logs import read_rows


def test_steps_table_equals_export(recorded_log_path):
    assert arrow_table(recorded_log_path).to_pylist() == read_rows(recorded_log_path)


def test_data_frame_flattens_nested_fields_of_assessment(recorded_log_path):
    assessment = assess(recorded_log_path, regret=10)
    frame = data_frame(assessment)
    result = assessment.results[0]
    assert frame.equals(data_frame(recorded_log_path, "results", regret=10))
    expected = [result.mean, result.regret.mean, result.components["r_risk"]]
    assert frame.loc[0, ["mean", "regret_mean", "components_r_risk"]].tolist() == expected
    assert "rating_ci_low" in data_frame(assessment, "ratings")
    assert "decision_best_location" in data_frame(assessment, "costliest")


def test_misspelled_table_name_raises_with_suggestion(recorded_log_path):
    with pytest.raises(SpeedRunError, match="did you mean 'slices'"):
        arrow_table(recorded_log_path, "slice")


def test_steps_table_rejects_assessment_and_assess_options(recorded_log_path):
    with pytest.raises(SpeedRunError, match="source is an Assessment"):
        arrow_table(assess(recorded_log_path, regret=0), "steps")
    with pytest.raises(SpeedRunError, match="Omit regret"):
        arrow_table(recorded_log_path, regret=0)


def test_parameter_types_list_every_table_and_every_option_of_assess(recorded_log_path):
    assessment = assess(recorded_log_path, regret=0)
    list_names = {name for name in Assessment.__struct_fields__ if isinstance(getattr(assessment, name), list)}
    assert set(get_args(TableName.__value__)) == {"steps", "episodes", "runs", *list_names}
    assert AssessOptions.__optional_keys__ == inspect.signature(assess).parameters.keys() - {"logs"}
