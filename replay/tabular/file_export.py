"""Exports the finished episodes of a log as JSONL or Parquet."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from replay.errors import LogError
from replay.log.reader import LogPath, LogReader, Run
from replay.log.storage import wrap_storage_errors
from replay.tabular.reply_columns import ChatMessages
from replay.tabular.step_table import StepTable, iter_step_tables, list_step_columns, select_reply_columns
from replay.tabular.summary_tables import EPISODE_COLUMNS, RUN_COLUMNS, iter_episode_tables, iter_run_tables
from speedrun.engine.state import Array
from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_file_atomically
from speedrun.infra.terminal import ProgressCallback
from speedrun.infra.validation import format_suggestion, require_extra

if TYPE_CHECKING:
    import pyarrow as pa

LogTableName = Literal["steps", "episodes", "runs"]
LOG_TABLE_NAMES: tuple[str, ...] = get_args(LogTableName)


def build_arrow_schema(columns: Mapping[str, object]) -> pa.Schema:
    """Build the Arrow schema of `columns`, in which a bare `list` is a list of floats.

    Raises:
        SpeedRunError: The `report` extra is not installed.
    """
    require_extra("report", "Arrow or Parquet output", "pyarrow")
    import pyarrow as pa

    def convert_type(annotation: Any) -> pa.DataType:
        if get_origin(annotation) is Union:  # Every union is `T | None`.
            return convert_type(get_args(annotation)[0])
        if annotation is ChatMessages:
            return pa.string()
        if annotation is list or get_origin(annotation) is list:
            return pa.list_(convert_type(next(iter(get_args(annotation)), float)))
        if is_typeddict(annotation):
            return pa.struct({name: convert_type(field) for name, field in get_type_hints(annotation).items()})
        return {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}[annotation]

    return pa.schema({name: convert_type(column_type) for name, column_type in columns.items()})


def convert_to_arrow(table: StepTable, schema: pa.Schema) -> pa.Table:
    """Convert `table` to an Arrow table. `schema` is the result of `build_arrow_schema` for its columns."""
    import pyarrow as pa

    def convert_column(name: str, column: Array) -> object:
        if name == "prompt":
            return list(map(_encode_prompt, column))
        if name == "talk_prompts":
            return [prompts and list(map(_encode_prompt, prompts)) for prompts in column]
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1]) if column.ndim == 2 else column

    return pa.table(list(itertools.starmap(convert_column, table.items())), schema=schema)


def _encode_prompt(prompt: object) -> str | None:
    return None if prompt is None else msgspec.json.encode(prompt).decode()


def select_table(
    runs: Sequence[Run], table_name: str, *, prompts: bool = False, usage: bool = False
) -> tuple[dict[str, object], Iterator[StepTable]]:
    """Return the column types and the rows of one of `LogTableName`. `export` describes the options.

    Raises:
        SpeedRunError: `table_name` is unknown, or that table has no column for `prompts`.
    """
    if table_name not in LOG_TABLE_NAMES:
        raise SpeedRunError(f"unknown table {table_name!r}; {format_suggestion(table_name, LOG_TABLE_NAMES)}")
    if table_name == "steps":
        reply_columns = select_reply_columns(runs, prompts=prompts, usage=usage)
        return list_step_columns(reply_columns), iter_step_tables(runs, reply_columns)
    if prompts:
        raise SpeedRunError(f"the table {table_name} has no prompts; export them with the table steps")
    return (
        (EPISODE_COLUMNS, iter_episode_tables(runs))
        if table_name == "episodes"
        else (RUN_COLUMNS, iter_run_tables(runs))
    )


def _write_jsonl(tables: Iterable[StepTable], column_types: Mapping[str, object], path: Path) -> None:
    # A struct is faster to create and to encode than a dictionary.
    row_type = msgspec.defstruct("JsonRow", list(column_types), gc=False)
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        for table in tables:
            columns = (column.tolist() for column in table.values())
            file.write(encoder.encode_lines(map(row_type, *columns, strict=True)))


def _write_parquet(tables: Iterable[StepTable], column_types: Mapping[str, object], path: Path) -> None:
    schema = build_arrow_schema(column_types)
    from pyarrow import parquet

    with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(convert_to_arrow(table, schema))


_WRITERS_BY_SUFFIX = {".jsonl": _write_jsonl, ".parquet": _write_parquet}


@contextlib.contextmanager
def write_output_atomically(output_path: Path, log_paths: Iterable[Path]) -> Iterator[Path]:
    """Yield a temporary path for a file that replaces `output_path` if the block succeeds.

    Missing parent directories are created.

    Raises:
        LogError: `output_path` is one of `log_paths`, or cannot be written.
    """
    with wrap_storage_errors(output_path):
        if output_path.exists() and any(map(output_path.samefile, log_paths)):
            raise LogError(f"the output file {output_path} is the log itself. Choose another path.")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with write_file_atomically(output_path) as temporary_path:
            yield temporary_path


def export(
    log: LogPath,
    out: str | os.PathLike[str],
    *,
    table: LogTableName = "steps",
    prompts: bool = False,
    usage: bool = False,
    progress: ProgressCallback | None = None,
) -> int:
    """Replay the finished episodes of a log, and write them to a file with one row per seat and step.

    Args:
        log: A log file, or a directory of log files.
        out: The output file, whose suffix selects the format: `.jsonl`, or `.parquet` with the `report` extra.
            An existing file is replaced only after every episode has been replayed.
        table: "steps", or "episodes" for one row per seat and episode, or "runs" for one row per seat and run.
        prompts: Whether the steps have the column `prompt` and, with talk, `talk_prompts`.
        usage: Whether the steps have the LLM token counts, the latency, the cost, the finish reason and the reasoning
            of their replies. The other tables always have the totals.
        progress: Called periodically with the number of written rows and the total number of rows.

    Returns:
        The number of rows.

    Raises:
        LogError: The log is missing or damaged, or `out` is a file of the log or cannot be written.
        SpeedRunError: `out` has another suffix, or the `report` extra is required and not installed.
    """
    output_path = Path(out).expanduser().absolute()
    write_tables = _WRITERS_BY_SUFFIX.get(output_path.suffix.lower())
    if write_tables is None:
        raise SpeedRunError(f"{output_path}: the output file name must end in .jsonl or .parquet")
    with LogReader(log) as reader:
        files = reader.list_files()
        if not files:
            raise LogError(f"no log in the directory {log}")
        runs = reader.read_runs()
        column_types, tables = select_table(runs, table, prompts=prompts, usage=usage)
        total_row_count = sum(_count_rows(run, table) for run in runs)

        def iter_tables() -> Iterator[StepTable]:
            row_count = 0
            for rows in tables:
                yield rows
                row_count += len(rows["run"])
                if progress:
                    progress(row_count, total_row_count)

        with write_output_atomically(output_path, [file.path for file in files]) as temporary_path:
            write_tables(iter_tables(), column_types, temporary_path)
    return total_row_count


def _count_rows(run: Run, table_name: LogTableName) -> int:
    scenario = run.header.scenario
    counts_per_seat = {
        "steps": run.finished_episode_count * scenario.steps,
        "episodes": run.finished_episode_count,
        "runs": 1,
    }
    return counts_per_seat[table_name] * scenario.seats
