"""Converts a log's steps, or the rows of an assessment, to an Arrow table or a pandas data frame."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from msgspec import inspect

from replay.evaluation.assessor import assess
from replay.evaluation.external.scorers import Scorers
from replay.evaluation.schema import Assessment
from replay.evaluation.talk_schema import Measure
from replay.log.reader import LogPaths, open_runs
from replay.tabular.file_export import LOG_TABLE_NAMES, build_arrow_schema, convert_to_arrow, select_table
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import ProgressCallback
from speedrun.infra.validation import format_suggestion, require_extra

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]
    import pyarrow as pa

type TableName = Literal[
    "steps",
    "episodes",
    "runs",
    "results",
    "slices",
    "comparisons",
    "worth",
    "ratings",
    "costliest",
    "encounters",
    "trends",
    "lies",
    "collusion",
    "judged",
    "usage",
    "probes",
]
type _FieldPath = tuple[str, ...]

_SCALAR_TYPES = {inspect.IntType: int, inspect.FloatType: float, inspect.BoolType: bool, inspect.StrType: str}
_ROW_TYPES = {
    field.name: field.type.item_type
    for field in inspect.type_info(Assessment).fields  # type: ignore[attr-defined]
    if isinstance(field.type, inspect.ListType)
}
_TABLE_NAMES = (*LOG_TABLE_NAMES, *_ROW_TYPES)


class AssessOptions(TypedDict, total=False):
    """The keyword arguments of `assess`."""

    regret: int
    replay_limit: int | None
    scorers: Scorers
    progress: ProgressCallback | None


def arrow_table(
    source: LogPaths | Assessment,
    of: TableName | None = None,
    *,
    prompts: bool = False,
    usage: bool = False,
    **options: Unpack[AssessOptions],
) -> pa.Table:
    """Return a log's steps, or one list of an assessment, as a PyArrow table.

    Nested fields become columns such as `regret_mean` and `conduct_lied`.

    Args:
        source: A log file, a directory of log files, a sequence of these, or an `Assessment`.
        of: A table of the export ("steps", "episodes" or "runs"), or the name of a list in `Assessment`, such as
            "results". The default is "steps" for logs and "results" for an assessment.
        prompts: Whether the steps have their prompts, as JSON text.
        usage: Whether the steps have their usage columns, as in `export`.
        **options: The keywords of `assess`, which apply if `source` has to be assessed.

    Returns:
        A table whose columns depend only on `of` and the other arguments, and on whether the logs have talk.
        Missing values are null.

    Raises:
        SpeedRunError: `of` is unknown, "steps" is combined with an assessment or with `options`, or the `report`
            extra is not installed.
        LogError: A log cannot be read or replayed.
    """
    table_name = of or ("results" if isinstance(source, Assessment) else "steps")
    if table_name not in _TABLE_NAMES:
        raise SpeedRunError(f"unknown table {table_name!r}; {format_suggestion(table_name, _TABLE_NAMES)}")
    if table_name not in LOG_TABLE_NAMES:
        if prompts or usage:
            raise SpeedRunError(f"prompts and usage apply to the table 'steps', not {table_name!r}")
        return _build_assessment_table(source, table_name, options)
    if isinstance(source, Assessment):
        raise SpeedRunError(f"the table {table_name!r} needs a log, but source is an Assessment. Pass the log's path.")
    if options:
        raise SpeedRunError(f"the table {table_name!r} takes no options of assess. Omit {', '.join(options)}.")
    with open_runs(source) as runs:
        column_types, tables = select_table(runs, table_name, prompts=prompts, usage=usage)
        schema = build_arrow_schema(column_types)  # This checks that PyArrow is installed.
        arrow_tables = [convert_to_arrow(table, schema) for table in tables]
    import pyarrow as pa

    return pa.concat_tables([schema.empty_table(), *arrow_tables])


def data_frame(
    source: LogPaths | Assessment,
    of: TableName | None = None,
    *,
    prompts: bool = False,
    usage: bool = False,
    **options: Unpack[AssessOptions],
) -> pd.DataFrame:
    """Return a log's steps, or one list of an assessment, as a pandas data frame.

    Nested fields become columns such as `regret_mean` and `conduct_lied`.

    Args:
        source: A log file, a directory of log files, a sequence of these, or an `Assessment`.
        of: A table of the export ("steps", "episodes" or "runs"), or the name of a list in `Assessment`, such as
            "results". The default is "steps" for logs and "results" for an assessment.
        prompts: Whether the steps have their prompts, as JSON text.
        usage: Whether the steps have their usage columns, as in `export`.
        **options: The keywords of `assess`, which apply if `source` has to be assessed.

    Returns:
        A data frame with the rows and columns of `arrow_table`.

    Raises:
        SpeedRunError: `of` is unknown, "steps" is combined with an assessment or with `options`, or the `report`
            extra is not installed.
        LogError: A log cannot be read or replayed.
    """
    require_extra("report", "a data frame", "pandas")
    return arrow_table(source, of, prompts=prompts, usage=usage, **options).to_pandas()


def _build_assessment_table(source: LogPaths | Assessment, table_name: str, options: AssessOptions) -> pa.Table:
    require_extra("report", "Arrow or Parquet output", "pyarrow")  # This precedes the slow assessment.
    import pyarrow as pa

    assessment = source if isinstance(source, Assessment) else assess(source, **options)
    column_types = dict(_iter_scalar_fields(_ROW_TYPES[table_name]))
    for name in assessment.results[0].scores if table_name == "results" and assessment.results else ():
        column_types.update(_iter_scalar_fields(inspect.type_info(Measure), ("scores", name)))
    schema = build_arrow_schema({"_".join(path): column_type for path, column_type in column_types.items()})
    rows = getattr(assessment, table_name)
    return pa.table([[_get_nested_value(row, path) for row in rows] for path in column_types], schema=schema)


def _iter_scalar_fields(type_info: inspect.Type, path: _FieldPath = ()) -> Iterator[tuple[_FieldPath, type]]:
    """Yield the path and the type of each scalar in `type_info`.

    The columns come from the types and not from the values, so missing values do not change them.
    """
    if isinstance(type_info, inspect.UnionType):  # Every union is `T | None`.
        yield from _iter_scalar_fields(type_info.types[0], path)
    elif isinstance(type_info, inspect.ListType | inspect.DictType):  # `Regret.turns` and `Result.scores` vary in size.
        return
    elif isinstance(type_info, inspect.StructType):
        for field in type_info.fields:
            yield from _iter_scalar_fields(field.type, (*path, field.name))
    elif isinstance(type_info, inspect.Metadata) and isinstance(type_info.type, inspect.DictType):
        for key in (type_info.extra or {})["keys"]:
            yield from _iter_scalar_fields(type_info.type.value_type, (*path, key))
    else:
        yield path, _SCALAR_TYPES[type(type_info)]


def _get_nested_value(value: object, path: Sequence[str]) -> object:
    """Return the value at `path`, or None if any part of the path is missing."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value
