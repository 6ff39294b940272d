"""Labels that are not one for each row, and files of labels whose names differ from their sources'."""

import h5py
import numpy as np
import pytest
import torch

from shardwin import ShardwinError
from shardwin.ingest import relabel
from tests.ingest.helpers import commanded, contents, ingested, recording, refusal, warned, write

pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.mark.parametrize("sources", ["'pairs/input_*.csv'", "pairs"])
def test_paired_names(here, sources):
    for name in ("sit", "run"):
        write(here / f"pairs/input_{name}.csv", f"1.5,{ord(name[0])}\n" * 3)
        write(here / f"pairs/annotation_{name}.csv", f"rest\n{name}\n{name}\n")
    assert "{name/input_/labels_}" in refusal("pairs/input_*", "s", labels_from="annotation_{name}")
    got = commanded(sources + " --labels-from '{name/input_/annotation_}'")
    assert got.labels == ["rest", "run", "run", "rest", "sit", "sit"]


def test_one_label_for_a_whole_file(here):
    for name in ("sit", "run"):
        write(here / f"npy/{name}/1.npy", recording(ord(name[0])))
        write(here / f"npy/{name}/1.label", f"{name}\n")
        write(here / f"npy/{name}/1.y", np.array(name))
        torch.save({"x": torch.zeros(40, 2), "y": name}, f"{name}.pt")
        np.savez(f"{name}.npz", x=np.zeros((40, 2)), y=name)
        with h5py.File(f"{name}.h5", "w") as file:
            file["x"] = np.zeros((40, 2))
            file.attrs["y"] = name
    ways = [
        ("npy", {"label": "{parent}"}),
        ("npy", {"labels_from": "{stem}.label"}),
        ("*.pt", {"label": "{stem}"}),
    ]
    ways += [("npy", {"labels_from": "{stem}.y"})]
    ways += [(pattern, {"label": "y"}) for pattern in ("*.pt", "*.npz", "*.h5")]
    for number, (sources, options) in enumerate(ways):
        assert ingested(sources, f"store{number}", **options).labels == ["run"] * 40 + ["sit"] * 40


@pytest.mark.parametrize(("rows", "every"), [(900, 3), (900, 100), (895, 100), (950, 100)])
@pytest.mark.parametrize(
    "options", [{"label": "y"}, {"labels_from": "y.txt", "drop": "y"}], ids=["key", "file"]
)
def test_a_label_for_so_many_rows(here, rows, every, options):
    labels = np.arange(900 // every) % 7
    np.savez("a.npz", x=recording(0, rows), y=labels)
    write(here / "y.txt", "".join(f"{label}\n" for label in labels))
    assert "--label-every" in refusal("a.npz", "s", label_every=every + 30, **options)
    assert "--label-every" in refusal("a.npz", "s", label_every=every // 2, **options)
    got = ingested("a.npz", "s", label_every=every, **options)
    assert got.labels == [*labels.repeat(every), *[None] * 50][:rows]


def test_a_header_is_not_taken_for_a_label_unseen(here):
    labels = write(here / "y.txt", "stage\nW\nN1\nW\n")
    warned(
        "'stage' is taken for the first",
        write(here / "a.npy", recording(0, 35)),
        "s",
        labels_from=labels,
        label_every=10,
    )


def test_padding_makes_no_other_class(here):
    np.savez("a.npz", x=np.zeros(3), y=np.array([b"ok", b"ok\0 ", b"ok "]))
    assert ingested("a.npz", "1", label="y").classes == ["ok"]
    assert ingested(write(here / "a.csv", "v,y\n" + "1,ok\n" * 50 + "2,ok\0\n"), "2", label="y").classes == [
        "ok"
    ]


def test_a_range_that_covers_no_row_warns(here):
    path = write(here / "a.csv", "id,v\na,1\na,2\nb,3\nb,4\n")
    ranges = write(here / "r.csv", "file,series,start,stop,label\na.csv,b,0,1,1\n")
    warned("1 of its ranges in --label-ranges cover no row", path, "s", series="id", label_ranges=ranges)


def test_relabeling_by_row_follows_no_row_that_has_moved(here):
    ranges = write(here / "r.csv", "start,stop,label\n1,2,1\n")
    ingested(write(here / "a.csv", "t,v\n1,1\n3,3\n2,2\n4,4\n"), "sorted", time="t", sort=True)
    warned("empty rows", write(here / "b.csv", "a,b\n,\n1,1\n2,2\n"), "holes")
    for store, words in (
        ("sorted", "--sort or `remove` put its rows"),
        ("holes", "its empty rows were skipped"),
    ):
        with pytest.raises(ShardwinError, match=words):
            relabel(store, "new", label_ranges=ranges, quiet=True)


def test_relabeling_has_its_own_stretch(here):
    ingested(
        write(here / "a.npy", recording(0, 4)),
        "s",
        labels_from=write(here / "y.npy", np.arange(2)),
        label_every=2,
    )
    relabel("s", "each", labels_from=write(here / "each.npy", np.arange(4)), quiet=True)
    relabel("s", "three", labels_from="y.npy", label_every=3, quiet=True)
    assert contents("s").sets == {"default": [0, 0, 1, 1], "each": [0, 1, 2, 3], "three": [0, 0, 0, 1]}
