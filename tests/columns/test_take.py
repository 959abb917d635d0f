import numpy as np
import pyarrow as pa
import pytest

from webdataset_builder._columns import encode


@pytest.mark.parametrize("smallest_sliced_row", [0, 1 << 20])
def test_both_ways_equal_take(monkeypatch, smallest_sliced_row):
    monkeypatch.setattr(encode, "SMALLEST_SLICED_ROW", smallest_sliced_row)
    rows = [{"lists": [[n] * n], "object": {"x": b"%d" % n} if n % 3 else None} for n in range(20)]
    whole = pa.Table.from_pylist(rows).append_column("json", pa.array(["1"] * 20, pa.json_()))
    table = pa.concat_tables([whole.slice(3, 9), whole.slice(12)])
    groups = np.array_split(np.random.default_rng(0).permutation(len(table)), 4)
    assert list(encode.take_each(table, groups)) == [table.take(group) for group in groups]
