"""Tests that the typed keywords, the configurations, the flags and the docstrings describe the same options."""

import dataclasses
import inspect
import re

import pytest

import actors
from actors import config
from actors.cli.flags import HostFlags, RunFlags, StudyFlags
from actors.cli.model_flags import ModelFlags
from actors.config import RunConfig
from speedrun import SpeedRunError
from speedrun.config.scenario_loader import DEFAULT_POOL, DEFAULT_SCENARIO

PUBLIC_FUNCTIONS = ("simulate", "join", "evaluate", "tournament", "fork")


def get_field_names(dataclass):
    return {field.name for field in dataclasses.fields(dataclass)}


def parse_parameter_descriptions(function):
    """Return the text of each `name: text` entry in the function's docstring, by name."""
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(function), re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def test_typed_keywords_equal_the_configuration_fields():
    assert config.ExecutionOptions.__optional_keys__ == get_field_names(config.ExecutionConfig)
    assert config.RunOptions.__optional_keys__ == get_field_names(config.RunConfig) - {"agent"}
    study_keys = config.EvaluationOptions.__optional_keys__ | config.TournamentOptions.__optional_keys__
    assert study_keys == get_field_names(config.StudyConfig) - {"agents"}


def test_model_flags_equal_the_model_options_except_those_that_need_a_table():
    assert get_field_names(ModelFlags) == config.ModelOptions.__optional_keys__ - {"engine", "extra_body", "prices"}


def test_default_flags_build_the_default_configurations():
    assert config.RunConfig(**RunFlags().build_arguments()[1]) == config.RunConfig()
    assert config.StudyConfig(**StudyFlags().build_options()) == config.StudyConfig()
    assert HostFlags().build_hosting() == config.Hosting()


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_async_form_has_the_signature_of_the_blocking_form(name):
    assert inspect.signature(getattr(actors, f"{name}_async")) == inspect.signature(getattr(actors, name))


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_describes_every_explicit_parameter(name):
    function = getattr(actors, name)
    assert set(inspect.signature(function).parameters) - {"options"} <= set(parse_parameter_descriptions(function))


def test_docstrings_describe_or_refer_to_every_keyword():
    assert config.RunOptions.__optional_keys__ <= set(parse_parameter_descriptions(actors.simulate))
    referenced_keywords = set(re.findall(r"`(\w+)`", actors.evaluate.__doc__))
    evaluation_keywords = set(parse_parameter_descriptions(actors.evaluate)) | referenced_keywords
    assert config.EvaluationOptions.__optional_keys__ <= evaluation_keywords
    tournament_only_keywords = config.TournamentOptions.__optional_keys__ - config.EvaluationOptions.__optional_keys__
    assert tournament_only_keywords <= set(parse_parameter_descriptions(actors.tournament))


@pytest.mark.parametrize(
    ("function", "keyword", "default"),
    [
        (actors.simulate, "agent", config.DEFAULT_AGENT),
        (actors.simulate, "pool", DEFAULT_POOL),
        (actors.simulate, "scenario", DEFAULT_SCENARIO),
        (actors.simulate, "episodes", config.DEFAULT_RUN_EPISODES),
        (actors.simulate, "log", config.DEFAULT_LOG),
        (actors.simulate, "deadline", int(config.DEFAULT_REMOTE_DEADLINE_SECONDS)),
        (actors.simulate, "max_missed", config.RunConfig.max_missed),
        (actors.evaluate, "episodes", config.DEFAULT_STUDY_EPISODES["eval"]),
        (actors.evaluate, "log", config.DEFAULT_STUDY_LOGS["eval"]),
        (actors.tournament, "episodes", config.DEFAULT_STUDY_EPISODES["tournament"]),
        (actors.tournament, "log", config.DEFAULT_STUDY_LOGS["tournament"]),
        (actors.tournament, "lineups", config.DEFAULT_LINEUPS),
    ],
)
def test_docstring_states_the_actual_default(function, keyword, default):
    assert re.search(rf'default is "?{re.escape(str(default))}\b', parse_parameter_descriptions(function)[keyword])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"model": "gpt2"}, "model must be a dict of model options .* its type is str"),
        ({"log": None}, "log must be a path"),
        ({"seats": ["hermit"]}, "seats must be a dict from seat index to agent"),
        ({"progress": True}, "progress must be a function"),
    ],
)
def test_option_of_the_wrong_type_raises_an_error_that_names_it(options, expected_message):
    with pytest.raises(SpeedRunError, match=expected_message):
        RunConfig(**options)
