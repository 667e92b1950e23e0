import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.targets import TARGETS

# An edit is a position as a fraction of the input's length, the number of bytes to delete per inserted byte, and the
# bytes to insert.
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([1, 1, 1, 0, 4]), st.binary(min_size=1, max_size=2)), max_size=3
)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_mutated_input_raises_no_unexpected_error(target):
    @given(st.sampled_from(target.build_corpus()), EDITS)
    def run_mutated_input(data, edits):
        for relative_position, deletion_ratio, inserted_bytes in edits:
            offset = int(relative_position * len(data))
            data = data[:offset] + inserted_bytes + data[offset + deletion_ratio * len(inserted_bytes) :]
        target.run(data)

    run_mutated_input()
