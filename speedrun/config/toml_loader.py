"""Reads TOML, resolves `extends` and merges overrides into defaults, for scenarios and recipes.

Call `read_toml`, `resolve_extends`, `merge_overrides` and `convert_config` within `wrap_config_errors`, which gives
their errors a public type and names the file or option that the values came from.
"""

import contextlib
import functools
import importlib.resources
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from speedrun.errors import SpeedRunError
from speedrun.infra.validation import find_name, format_suggestion, has_lone_surrogate

MAX_FILE_BYTES = 256 * 1024

type TomlTable = dict[str, Any]
type _KeyPath = tuple[str, ...]

_get_type_info = functools.cache(inspect.type_info)


class _ConfigError(Exception):
    """A configuration is invalid. `wrap_config_errors` converts this into the caller's error type."""


@contextlib.contextmanager
def wrap_config_errors(origin: object, error_type: type[SpeedRunError]) -> Iterator[None]:
    """Convert the errors of this module's functions into `error_type`, with any `origin` at the message's start."""
    prefix = "" if origin is None else f"{origin}: "
    try:
        yield
    except _ConfigError as error:
        raise error_type(f"{prefix}{error}") from None
    except RecursionError:
        raise error_type(f"{prefix}values are nested too deeply") from None


def list_packaged_files(package: str, directory_name: str) -> dict[str, Traversable]:
    """Return the TOML files in a data directory of `package`, by file name without the suffix, in sorted order."""
    directory = importlib.resources.files(package) / directory_name
    files = sorted(directory.iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}


def read_toml(path: Traversable) -> TomlTable:
    """Parse a UTF-8 TOML file of at most `MAX_FILE_BYTES`, with or without a byte order mark.

    Raises:
        FileNotFoundError: `path` does not exist. The caller reports this, because it knows the built-in alternatives.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise _ConfigError(f"the file is larger than the limit of {MAX_FILE_BYTES // 1024} KiB")
        return tomllib.loads(content.decode("utf-8-sig"))
    except FileNotFoundError:
        raise
    except UnicodeDecodeError:
        raise _ConfigError("not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise _ConfigError(error) from None


def resolve_extends(
    config_type: type[msgspec.Struct],
    table: Mapping[str, Any],
    parent_names: Collection[str],
    load_parent: Callable[[str], TomlTable],
) -> tuple[TomlTable, TomlTable]:
    """Split `table` into the values that it inherits and the overrides that it applies to them.

    Args:
        config_type: The schema, whose defaults are inherited if `table` has no `extends` key.
        table: The contents of a scenario or a recipe. It is not modified.
        parent_names: The names that `extends` may have as its value.
        load_parent: Returns the complete values of one of `parent_names`.

    Returns:
        The inherited values, and `table` without `extends`.
    """
    overrides = dict(table)
    extends_key = find_name("extends", overrides)
    if extends_key is None:
        return msgspec.to_builtins(config_type()), overrides
    input_name = str(overrides.pop(extends_key))
    parent_name = find_name(input_name, parent_names)
    if parent_name is None:
        suggestion = format_suggestion(input_name, parent_names)
        raise _ConfigError(f"extends {input_name!r}, which is not built in; {suggestion}")
    return load_parent(parent_name), overrides


def merge_overrides(
    config_type: type, defaults: TomlTable, overrides: Mapping[str, Any], known_names: Iterable[str] = ()
) -> TomlTable:
    """Merge `overrides` into `defaults` recursively, following the schema `config_type`.

    Keys, the values of a `Literal` and any string that matches one of `known_names` are accepted in any letter case and
    with any separators, and are replaced by their canonical spelling. A list of strings may be written as one
    comma-separated string.

    Returns:
        A new table. `convert_config` checks its types and limits.
    """
    return dict(_OverrideMerger(known_names).merge(_get_type_info(config_type), defaults, overrides, ()))


def merge_tables(base: Any, override: Any) -> Any:
    """Merge two tables recursively without a schema. Unless both are mappings, `override` replaces `base`."""
    if not (isinstance(base, Mapping) and isinstance(override, Mapping)):
        return override
    return {**base, **{key: merge_tables(base.get(key), value) for key, value in override.items()}}


def convert_config[Config](values: TomlTable, config_type: type[Config]) -> Config:
    """Convert `values` into a `config_type`, checking every type and limit."""
    try:
        return msgspec.convert(values, config_type)
    except msgspec.ValidationError as error:
        raise _ConfigError(_format_validation_error(error, ())) from None


def _format_validation_error(error: msgspec.ValidationError, key_path: _KeyPath) -> str:
    problem, _, relative_key = str(error).partition(" - at `$")
    dotted_key = (".".join(key_path) + relative_key.rstrip("`")).lstrip(".")
    return f"{dotted_key}: {problem}" if dotted_key else problem


def _validate_unicode(text: str, key_path: _KeyPath) -> None:
    if has_lone_surrogate(text):
        raise _ConfigError(f"{'.'.join(key_path) or 'a key'}: {text!a} is not valid Unicode")


class _OverrideMerger(NamedTuple):
    known_names: Iterable[str]

    def merge(self, schema: inspect.Type, default: Any, override: Any, key_path: _KeyPath) -> Any:
        """Return the value at `key_path`: `override` in its canonical form, merged into `default` if it is a table."""
        if hasattr(override, "tolist"):  # This detects a NumPy scalar or array without importing NumPy.
            override = override.tolist()
        if isinstance(schema, inspect.UnionType) and isinstance(override, Mapping):  # An optional table.
            schema = next((option for option in schema.types if isinstance(option, inspect.StructType)), schema)
        if isinstance(schema, inspect.StructType | inspect.DictType) and isinstance(override, Mapping):
            return self._merge_table(schema, default or {}, override, key_path)
        if isinstance(schema, inspect.VarTupleType):
            if isinstance(override, str) and isinstance(schema.item_type, inspect.StrType):
                override = [item.strip() for item in override.split(",") if item.strip()]
            if isinstance(override, list | tuple):
                return [self.merge(schema.item_type, None, item, key_path) for item in override]
        if isinstance(override, str) and isinstance(schema, inspect.LiteralType):
            choices = [str(value) for value in schema.values]
            choice = find_name(override, choices)
            if choice is None:
                suggestion = format_suggestion(override, choices)
                raise _ConfigError(f"{'.'.join(key_path)}: unknown value {override!r}; {suggestion}")
            return choice
        if isinstance(override, str):
            _validate_unicode(override, key_path)
            return find_name(override, self.known_names) or override
        return override

    def _merge_table(
        self,
        schema: inspect.StructType | inspect.DictType,
        defaults: TomlTable,
        overrides: Mapping[str, Any],
        key_path: _KeyPath,
    ) -> TomlTable:
        merged = dict(defaults)
        overridden_keys = set()
        for input_key, override in overrides.items():
            _validate_unicode(str(input_key), key_path)
            if isinstance(schema, inspect.DictType):
                if schema.max_length and len(merged) > schema.max_length:
                    break  # `convert_config` reports that there are too many entries.
                key = find_name(input_key, merged) or input_key
                merged[key] = self._merge_dict_entry(schema.value_type, defaults, key, override, key_path)
            else:
                field_schemas = {field.name: field.type for field in schema.fields}
                key = find_name(input_key, field_schemas) or input_key
                if key not in field_schemas:
                    suggestion = format_suggestion(input_key, field_schemas)
                    raise _ConfigError(f"unknown key {'.'.join((*key_path, input_key))!r}; {suggestion}")
                merged[key] = self.merge(field_schemas[key], defaults.get(key), override, (*key_path, key))
            if key in overridden_keys:
                raise _ConfigError(f"{'.'.join((*key_path, key))} is set twice")
            overridden_keys.add(key)
        return merged

    def _merge_dict_entry(self, schema: Any, defaults: TomlTable, key: str, override: Any, key_path: _KeyPath) -> Any:
        """Merge one entry and validate it separately, because msgspec's messages omit the keys of a dict."""
        entry = self.merge(schema, defaults.get(key), override, (*key_path, key))
        if not isinstance(schema, inspect.StructType):
            return entry
        try:
            msgspec.convert(entry, schema.cls)
        except msgspec.ValidationError as error:
            message = _format_validation_error(error, (*key_path, key))
            if key not in defaults and "missing required" in str(error):
                message += f" (to change an existing entry, {format_suggestion(key, defaults)})"
            raise _ConfigError(message) from None
        return entry
