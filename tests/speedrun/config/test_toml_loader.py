import msgspec
import pytest

from speedrun import SpeedRunError
from speedrun.config.toml_loader import merge_tables, resolve_extends, wrap_config_errors

PARENTS = {"large_model": {"size": 8}}


class Config(msgspec.Struct):
    size: int = 1


def test_table_without_extends_inherits_the_schema_defaults():
    assert resolve_extends(Config, {"size": 2}, PARENTS, PARENTS.get) == ({"size": 1}, {"size": 2})


def test_table_with_extends_inherits_the_parent_values_and_is_not_modified():
    table = {"Extends": "Large-Model", "size": 2}
    assert resolve_extends(Config, table, PARENTS, PARENTS.get) == ({"size": 8}, {"size": 2})
    assert "Extends" in table


def test_unknown_parent_error_names_the_origin_and_suggests_a_name():
    expected_message = r"mine\.toml: extends 'large_modle', which is not built in; did you mean 'large_model'"
    with pytest.raises(SpeedRunError, match=expected_message), wrap_config_errors("mine.toml", SpeedRunError):
        resolve_extends(Config, {"extends": "large_modle"}, PARENTS, PARENTS.get)


def test_merge_tables_merges_nested_tables_and_replaces_other_values():
    base = {"table": {"kept": 1, "list": [1, 2]}, "replaced": {"key": 1}}
    override = {"table": {"list": [3]}, "replaced": 0, "added": 2}
    assert merge_tables(base, override) == {"table": {"kept": 1, "list": [3]}, "replaced": 0, "added": 2}
