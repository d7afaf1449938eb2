"""`NameIndex`, compared with a dict."""

import numpy as np
import polars as pl
import pytest

from pagecast.stream.core import name_index


@pytest.mark.parametrize("colliding", [False, True])
def test_lookups_equal_a_dict_across_additions_and_replacements(monkeypatch, colliding):
    monkeypatch.setattr(name_index, "_CHUNK_SIZE", 7)
    if colliding:
        monkeypatch.setattr(name_index, "_hash_names", lambda names: names.str.len_bytes().to_numpy().astype(np.int64))
    random = np.random.default_rng(0)
    names = ["/first"]
    table = name_index.NameIndex(pl.Series(names))
    for iteration in range(40):
        queries = pl.Series(names[1:] if iteration % 2 else [*names[::-2], "/unknown"], dtype=pl.String)
        table.find_indices(queries)
        new = [f"/a-page-with-a-long-name/{iteration}/{index}" for index in range(random.integers(1, 9))]
        if iteration % 3 == 2:
            indices = random.permutation(len(names))[: len(new)]
            table.replace_names(indices, pl.Series(new[: len(indices)]))
            for index, name in zip(indices, new, strict=False):
                names[index] = name
        else:
            table.add_names(pl.Series(new))
            names += new
        rows = {name: row for row, name in enumerate(names)}
        assert table.find_indices(queries).tolist() == [rows.get(name, -1) for name in queries]
        assert table.names.to_list() == names
