import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedrun.engine.column_codec import ColumnCodec
from speedrun.engine.state import FLOAT, INT, create_record_dtype

RECORD_DTYPE = create_record_dtype(count=INT, fraction=FLOAT)
WIDTH_BOUNDARIES = st.sampled_from([0, 127, 128, -128, -129, 32_767, 32_768, -32_768, -32_769, 2**31 - 1, -(2**31)])


@given(st.lists(st.tuples(WIDTH_BOUNDARIES, st.floats()), min_size=1), st.booleans(), st.integers(0, 3))
def test_unpack_restores_packed_rows_bit_for_bit(values, compact, first_row):
    records = np.array(values, RECORD_DTYPE)
    codec = ColumnCodec(RECORD_DTYPE)
    unpacked = codec.unpack(codec.pack(records, compact=compact), records.shape, slice(first_row, None))
    assert unpacked.tobytes() == records[first_row:].tobytes()


@pytest.mark.parametrize("length", [0, 16, 19, 22, 32])
def test_unpack_rejects_data_of_the_wrong_length(length):
    with pytest.raises(ValueError, match=f"columns of 2 records must have 18 or 20 or 24 bytes, but have {length}"):
        ColumnCodec(RECORD_DTYPE).unpack(bytes(length), (2,))
