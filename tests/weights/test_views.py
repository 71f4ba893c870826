from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.types.quantized import GroupedRows, GroupFormat, is_grouped
from ebbtide.weights import views
from ebbtide.weights.views import reading_bytes, rows_of, transposed

VALUES = np.arange(70 * 33, dtype=np.uint16).reshape(70, 33)


@dataclass(eq=False)
class Plain:
    shape = VALUES.shape
    rows_read: int = 0

    def read(self, start, stop):
        self.rows_read += len(VALUES[start:stop])
        return VALUES[start:stop].copy()


class Grouped(Plain):
    group_format = GroupFormat(4, 32, has_offsets=False)

    def read_groups(self, start, stop):
        return GroupedRows(VALUES[start:stop], VALUES[start:stop, :1], None)


@given(st.lists(st.tuples(st.integers(0, 35), st.integers(0, 35)).map(sorted)))
def test_any_reads_of_a_transposed_matrix_give_its_rows(ranges):
    matrix = transposed(Plain())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "_BAND_WEIGHTS", 70 * 8)
        for start, stop in ranges:
            rows = matrix.read(start, stop)
            assert rows.flags.c_contiguous
            np.testing.assert_array_equal(rows, VALUES.T[start:stop])


def test_a_transposed_matrix_that_is_read_in_order_is_read_once():
    source = Plain()
    matrix = transposed(source)
    for start in range(0, 33, 4):
        matrix.read(start, start + 4)
    assert source.rows_read == 70
    assert transposed(matrix) is source
    assert reading_bytes(rows_of(matrix, 0, 4)) > VALUES.nbytes > reading_bytes(source) == 0


def test_rows_keep_their_groups_and_end_where_they_were_cut():
    assert not is_grouped(rows_of(Plain(), 10, 20))
    part = rows_of(rows_of(Grouped(), 5, 60), 5, 15)
    assert is_grouped(part)
    assert (part.shape, part.group_format) == ((10, 33), Grouped.group_format)
    np.testing.assert_array_equal(part.read(2, 99), VALUES[12:20])
    np.testing.assert_array_equal(part.read_groups(2, 99).codes, VALUES[12:20])


@given(
    st.lists(st.integers(0, 28), min_size=1),
    st.integers(1, 5),
    st.integers(0, 40),
    st.integers(0, 40),
)
def test_runs_of_rows_and_of_columns_come_in_the_order_given(starts, size, start, stop):
    indices = [first + offset for first in starts for offset in range(size)]
    rows = views.row_runs(Grouped(), starts, size)
    np.testing.assert_array_equal(rows.read(start, stop), VALUES[indices][start:stop])
    np.testing.assert_array_equal(rows.read_groups(start, stop).codes, VALUES[indices][start:stop])
    columns = views.column_runs(Plain(), starts, size)
    np.testing.assert_array_equal(columns.read(start, stop), VALUES[start:stop, indices])
    np.testing.assert_array_equal(
        views.columns_of(rows, 3, 9).read(0, 99), VALUES[indices][:99, 3:9]
    )
