"""Serializes record arrays column by column, which is their format on the wire and in the log.

The integer columns come first. They are signed and little-endian, and all have the same width, which the decoder infers
from the length of the data. The float and key columns follow, with eight bytes per value.
"""

import math

import numpy as np

from speedrun.engine.state import INT, Array
from speedrun.infra.jit import jit_compile

_INTEGER_DTYPES_BY_WIDTH: dict[int, np.dtype[np.signedinteger]] = {
    1: np.dtype("i1"),
    2: np.dtype("<i2"),
    4: np.dtype("<i4"),
}
# Floats and keys are copied as 64-bit words, which preserves every bit.
_WORD_DTYPE = np.dtype("<i8")
_ALL_ROWS = slice(None)
# Records are transposed in blocks, one column at a time. The columns of a batch of 1,024 start at multiples of 4 KiB,
# so writing to all of them at once would make them evict each other from the CPU cache.
_ROWS_PER_BLOCK = 64


class ColumnCodec:
    """Packs and unpacks arrays of one record dtype, whose fields are 64 bits wide with the integers first.

    Attributes:
        dtype: The record dtype.
        field_names: The names of the fields that are packed.
    """

    def __init__(self, dtype: np.dtype[np.void], last_field: str | None = None) -> None:
        """Create a codec for the fields up to and including `last_field`, or for all fields if it is None."""
        field_names = list(dtype.names or ())
        self.field_names = field_names[: field_names.index(last_field) + 1] if last_field else field_names
        self.dtype = dtype
        self._words_per_record = dtype.itemsize // 8
        self._int64_view_dtype = np.dtype((INT, (self._words_per_record,)))
        field_dtypes = [dtype[name] for name in self.field_names]
        self._integer_column_count = sum(field.itemsize // 8 for field in field_dtypes if field.base == INT)
        self._word_column_count = sum(field.itemsize // 8 for field in field_dtypes if field.base != INT)
        self._allocate = np.zeros if last_field else np.empty

    def as_int64_view(self, records: Array) -> Array:
        """View each record as 64-bit words along a new last axis, which NumPy copies much faster than records."""
        return records.view(self._int64_view_dtype)

    def pack(self, records: Array, *, compact: bool = False) -> bytes:
        """Serialize `records`.

        Args:
            records: An array of any shape, whose integers fit in 32 bits.
            compact: Whether integers have the smallest width that holds them all, instead of four bytes.
        """
        record_count = records.size
        rows = records.view(self._int64_view_dtype).reshape(record_count, -1)
        integer_columns = np.empty((self._integer_column_count, record_count), _INTEGER_DTYPES_BY_WIDTH[4])
        word_columns = np.empty((self._word_column_count, record_count), _WORD_DTYPE)
        min_width = _copy_rows_to_columns(rows, integer_columns, word_columns)
        if compact:
            integer_columns = integer_columns.astype(_INTEGER_DTYPES_BY_WIDTH[min_width])
        return b"".join((integer_columns.data, word_columns.data))

    def get_integer_width(self, data: bytes, record_count: int) -> int:
        """Return the number of bytes per integer in `data`.

        Raises:
            ValueError: The length of `data` is not that of `record_count` packed records.
        """
        word_bytes = 8 * self._word_column_count * record_count
        integer_count = self._integer_column_count * record_count
        width, remainder = divmod(len(data) - word_bytes, integer_count)
        if remainder or width not in _INTEGER_DTYPES_BY_WIDTH:
            lengths = " or ".join(str(word_bytes + integer_count * valid) for valid in _INTEGER_DTYPES_BY_WIDTH)
            raise ValueError(f"the columns of {record_count} records must have {lengths} bytes, but have {len(data)}")
        return width

    def unpack(self, data: bytes, shape: tuple[int, ...], rows: slice = _ALL_ROWS) -> Array:
        """Deserialize records. Fields that were not packed are zero.

        Args:
            data: The result of `pack`.
            shape: The shape of the packed array.
            rows: The contiguous part of the first axis to return.

        Raises:
            ValueError: The length of `data` does not match `shape`.
        """
        record_count = math.prod(shape)
        width = self.get_integer_width(data, record_count)
        start, stop, _ = rows.indices(shape[0])
        records = self._allocate((stop - start, *shape[1:]), self.dtype)
        word_offset = self._integer_column_count * record_count * width
        _copy_columns_to_rows(
            np.ndarray((self._integer_column_count, record_count), _INTEGER_DTYPES_BY_WIDTH[width], data),
            np.ndarray((self._word_column_count, record_count), _WORD_DTYPE, data, word_offset),
            start * record_count // shape[0],
            np.ndarray((records.size, self._words_per_record), INT, records),
        )
        return records

    def find_first_difference(self, actual: Array, expected: Array) -> int | None:
        """Return the first index along axis 0 at which any bit of a packed field differs, or None if none does."""
        record_index = _find_first_different_row(
            self.as_int64_view(actual).reshape(actual.size, -1),
            self.as_int64_view(expected).reshape(actual.size, -1),
            self._integer_column_count + self._word_column_count,
        )
        return None if record_index < 0 else record_index * len(actual) // actual.size


@jit_compile
def _find_first_different_row(actual: Array, expected: Array, column_count: int) -> int:
    """Return the first row that differs in its first `column_count` columns, or -1."""
    for row in range(len(actual)):
        different_bits = 0
        for column in range(column_count):
            different_bits |= actual[row, column] ^ expected[row, column]
        if different_bits:
            return row
    return -1


@jit_compile
def _copy_rows_to_columns(rows: Array, integer_columns: Array, word_columns: Array) -> int:
    """Transpose `rows` into the two column arrays, and return the smallest width in bytes that holds every integer."""
    magnitude_bits = 0
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        block = rows[start : start + _ROWS_PER_BLOCK]
        for column in range(len(integer_columns)):
            integers = integer_columns[column, start:]
            for row in range(len(block)):
                value = block[row, column]
                integers[row] = value
                magnitude_bits |= value ^ (value >> 63)  # A negative value contributes its complement.
        for column in range(len(word_columns)):
            words = word_columns[column, start:]
            for row in range(len(block)):
                words[row] = block[row, len(integer_columns) + column]
    if magnitude_bits < 2**7:
        return 1
    return 2 if magnitude_bits < 2**15 else 4


@jit_compile
def _copy_columns_to_rows(integer_columns: Array, word_columns: Array, first_record: int, rows: Array) -> None:
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        block = rows[start : start + _ROWS_PER_BLOCK]
        for column in range(len(integer_columns)):
            integers = integer_columns[column, first_record + start :]
            for row in range(len(block)):
                block[row, column] = integers[row]
        for column in range(len(word_columns)):
            words = word_columns[column, first_record + start :]
            for row in range(len(block)):
                block[row, len(integer_columns) + column] = words[row]
