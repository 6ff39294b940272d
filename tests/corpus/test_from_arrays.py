"""Arrays as callers really have them."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import shardwin as sw
from tests.paths import one_pass
from tests.stores import positions


def read_only(array, folder):
    array.flags.writeable = False
    return array


def mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def swapped(array, folder):
    return array.astype(array.dtype.newbyteorder())


def unaligned(array, folder):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


FORMS = {
    "fortran": lambda array, _: np.asfortranarray(array),
    "every other": lambda array, _: array.repeat(2, -1)[..., ::2],
    "reversed": lambda array, _: array[::-1].copy()[::-1],
    "read-only": read_only,
    "swapped": swapped,
    "unaligned": unaligned,
    "memmap": mapped,
    "swapped fortran memmap": lambda array, folder: mapped(np.asfortranarray(swapped(array, folder)), folder),
    "tensor": lambda array, _: torch.from_numpy(array.T.copy()).t(),
    "pandas": lambda array, _: pd.DataFrame(array) if array.ndim == 2 else pd.Series(array),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lengths", [[500], [200, 0, 3, 300]])
def test_any_form_of_array_gives_the_same_windows(tmp_path, form, lengths):
    def corpus(convert):
        x = [positions(i, n) for i, n in enumerate(lengths)]
        x[0][77, 1] = np.nan
        rows = [np.arange(n) for n in lengths]
        fields = [x, [r // 9 % 3 for r in rows], [-some[:, :2] for some in x], [r % 5 > 0 for r in rows]]
        fields.append([r + 7 * (r > 99) for r in rows])
        return sw.from_arrays(*([convert(array, tmp_path) for array in field] for field in fields))

    plain, other = corpus(lambda array, _: array), corpus(FORMS[form])
    np.testing.assert_allclose(other.stats().std, plain.stats().std, rtol=1e-12)
    assert other.class_counts == plain.class_counts
    for target, normalize in ((sw.Label("each"), None), (sw.Values(ahead=1), plain.stats())):
        window = sw.Window(6, target=target, nan="drop", max_gap=2)
        x, y, info = one_pass(sw.WindowDataset(other, window, 64, normalize=normalize, info=True))
        expected = one_pass(sw.WindowDataset(plain, window, 64, normalize=normalize, info=True))
        torch.testing.assert_close([x, y, info], expected, rtol=0, atol=0)
        assert normalize or torch.equal(x[:, 0, 0], (info.series * 100_000 + info.start).float())


@pytest.mark.parametrize(
    "form", ["fortran", "every other", "swapped", "unaligned", "memmap", "tensor", "pandas"]
)
def test_no_form_of_array_is_copied(tmp_path, form):
    x = FORMS[form](positions(0, 40_000, 250), tmp_path)
    dataset = sw.WindowDataset  # Its import is not to be measured.
    tracemalloc.start()
    try:
        corpus = sw.from_arrays(x)
        data = dataset(corpus, sw.Window(4, stride=10), 64, normalize=corpus.stats(), memory="8MB")
        assert sum(map(len, data)) == 4_000
        assert tracemalloc.get_traced_memory()[1] < 10e6  # Of 40 MB.
    finally:
        tracemalloc.stop()


def test_a_memmap_larger_than_memory_rolls(tmp_path):
    x = mapped(swapped(positions(0, 100_000, 32), tmp_path), tmp_path)
    data = sw.WindowDataset(sw.from_arrays(x[5:, 1:]), sw.Window(4, stride=5), 256, memory="6MB", info=True)
    got, info = one_pass(data)
    assert not data._pipeline.planner.layout().resident
    np.testing.assert_array_equal(got, x[5:, 1:][info.start.numpy()[:, None] + np.arange(4)])
    assert sorted(info.start.tolist()) == list(range(0, 99_992, 5))


@pytest.mark.parametrize(
    "labels",
    [
        ["b", float("nan"), "a", "b"],
        pd.Series(["b", None, "a", "b"]),
        pd.Series(["b", None, "a", "b"], dtype="string"),
        pd.Series(["b", None, "a", "b"], dtype="category"),
    ],
)
def test_a_missing_text_label_is_no_class(labels):
    corpus = sw.from_arrays(np.zeros(4), labels)
    assert (corpus.classes, corpus.class_counts) == (["a", "b"], [1, 2])


@pytest.mark.parametrize("form", ["read-only", "fortran", "memmap", "tensor"])
def test_an_answer_that_was_left_among_the_features_is_refused(tmp_path, form):
    table = FORMS[form](np.c_[positions(0, 50, 2), np.arange(50) // 30], tmp_path)
    now, later = (sw.Window(4, target=sw.Values(ahead=ahead)) for ahead in (0, 1))
    leaky = sw.from_arrays(table, table[:, -1], table[:, 2:])
    for window, message in ((4, "labels are column '2' of x"), (now, "target '2' .* also in x")):
        with pytest.raises(sw.ShardwinError, match=message):
            sw.WindowDataset(leaky, window, 8)
        for corpus in (
            leaky.select(columns=[0, 1]),
            sw.from_arrays(table[:, :2], table[:, -1], table[:, 2:]),
        ):
            assert sw.WindowDataset(corpus, window, 8).lookup(0, 26)[1] == 0
    for window in (later, sw.Window(4, target=sw.Label(ahead=1))):
        assert sw.WindowDataset(leaky, window, 8).lookup(0, 26)[1] == 1


FRAME, X = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}), np.zeros((2, 2))


def test_a_frame_names_its_columns():
    assert sw.from_arrays([FRAME, FRAME]).columns == ["a", "b"]
    assert sw.from_arrays(FRAME["a"], columns="load").columns == ["load"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [FRAME, FRAME[["b", "a"]]]}, r"x\[1\] has the columns 'b', 'a', but x\[0\] has 'a', 'b'"),
        ({"x": [X, X], "targets": [FRAME, FRAME[["b", "a"]]]}, r"targets\[1\] has the columns"),
        ({"columns": "ab"}, "2 different names"),
        ({"columns": {"a", "b"}}, "columns gives an order"),
        ({"labels": ["a", "b"], "classes": {"a", "b"}}, "classes gives an order"),
        ({"labels": pd.Series([[1], [2]])}, "not list"),
        ({"time": np.array(["1500-01-01", "1700-01-01"], "M8[D]")}, "from 1678 to 2261"),
        ({"time": np.array([1, 2**63], np.uint64)}, "64-bit times cannot hold"),
        ({"x": [X, X], "time": [np.array([0.5, 1]), np.array([2**60, 2**60 + 1])]}, "of one dtype"),
        ({"time": pd.Series(pd.date_range("2024", periods=2, tz="UTC"))}, "tz_convert"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(arguments, message):
    with pytest.raises(sw.ShardwinError, match=message):
        sw.from_arrays(**{"x": X} | arguments)
