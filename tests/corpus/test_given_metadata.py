import numpy as np
import pandas as pd
import pytest

import shardwin as sw

X = [np.zeros((5, 1)), np.zeros((7, 1))]
COLUMNS = {"site": ["north", None], "age": np.array([31, 45])}


@pytest.mark.parametrize(
    "table", [COLUMNS, pd.DataFrame(COLUMNS), [{"site": "north", "age": 31}, {"age": 45}]]
)
def test_each_form_gives_a_dict_for_each_series(table):
    corpus = sw.from_arrays(X, metadata=table)
    assert [series.metadata for series in corpus.series] == [{"site": "north", "age": 31}, {"age": 45}]
    assert corpus.select(series=1).series[0].metadata == {"age": 45}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"site": "ab"}, "one value for each of the 2 series"),
        ([{"age": 1}], "each of the 2 series"),
        ({"age": [1, [2]]}, "series 1 has .* for 'age'"),
    ],
)
def test_what_does_not_fit_the_series_is_refused(table, words):
    with pytest.raises(sw.ShardwinError, match=words):
        sw.from_arrays(X, metadata=table)
