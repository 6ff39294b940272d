"""Where labels come from, and how classes are numbered."""

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import relabel, verify
from tests.ingest.helpers import contents, files_of, ingested, recording, refusal, write


def labelled(folder, *files):
    for number, labels in enumerate(files):
        write(folder / f"{number}.csv", "v,y\n" + "".join(f"{row},{y}\n" for row, y in enumerate(labels)))
    return folder


@pytest.mark.parametrize(
    ("files", "options", "classes", "ids", "ranked"),
    [
        ([[0, "3.0"], [" 1"]], {}, [0, 1, 2, 3], [0, 3, 1], True),
        ([[1, 1], [-1]], {}, [-1, 1], [1, 1, 0], True),
        ([[70_000, 9], [10]], {}, [9, 10, 70_000], [2, 0, 1], True),
        ([["b", "c"], ["a", ""]], {}, ["a", "b", "c"], [1, 2, 0, -1], False),
        ([["TRUE", "true"]], {}, [False, True], [1, 1], True),
        ([["A", "a", "none", "NA"]], {}, ["A", "a", "none"], [0, 1, 2, -1], False),
        ([["Up", "UP"]], {"classes": ["UP", "Up"]}, ["UP", "Up"], [1, 0], True),
        ([["b", "a"]], {"classes": ["c", "b", "a"]}, ["c", "b", "a"], [1, 2], True),
        ([[0, 1]], {"classes": ["1", "0"]}, [1, 0], [1, 0], True),
        ([[0.5, 1]], {"classes": [0.5, 1]}, [0.5, 1], [0, 1], True),
        ([[0, -1, 2, "?"]], {"unlabeled": [-1, "?"]}, [0, 1, 2], [0, -1, 2, -1], True),
    ],
)
def test_numbering(tmp_path, out, part_per_file, files, options, classes, ids, ranked):
    got = ingested(labelled(tmp_path / "raw", *files), out, label="y", **options)
    assert (repr(got.classes), got.y.tolist(), got.schema.label_sets[0].ranked) == (
        repr(classes),
        ids,
        ranked,
    )
    assert sw.open(out).class_counts == [ids.count(i) for i in range(len(classes))]
    assert not list(out.glob("parts/*/labels-*")), "labels that were foreseen are written once"


@pytest.mark.parametrize("late", [-1, "zzz"])
def test_a_late_label_that_is_no_id_renumbers_all_parts(tmp_path, out, part_per_file, small_batches, late):
    files = [[0, 5], [5, 2] * 2000 + [late], [7]]
    got = ingested(labelled(tmp_path / "raw", *files), out, label="y", threads=1)
    assert got.classes == ([-1, 0, 2, 5, 7] if late == -1 else [0, 2, 5, 7, "zzz"])
    assert got.labels == [label for labels in files for label in labels]
    assert verify(out, quiet=True).complete
    for version in range(2, got.version):
        early = contents(out, version)
        assert early.labels == [label for name in early.names for label in files[int(name[0])]]


def test_labels_new_in_an_append_take_the_next_ids(tmp_path, out):
    ingested(labelled(tmp_path / "a", ["m", "x"]), out, label="y")
    assert "must begin with" in refusal(labelled(tmp_path / "b", ["z", "x", "b"]), out, classes=["b", "m"])
    got = ingested(tmp_path / "b", out, label="y")
    assert (got.classes, got.y.tolist()) == (["m", "x", "b", "z"], [0, 1, 3, 1, 2])


def test_whole_numbers_stay_their_own_ids_in_an_append(tmp_path, out):
    ingested(labelled(tmp_path / "a", [0, 1]), out, label="y")
    assert ingested(labelled(tmp_path / "b", [4]), out).y.tolist() == [0, 1, 4]
    assert ingested(labelled(tmp_path / "c", [-1]), out).classes == [0, 1, 2, 3, 4, -1]


def test_labels_that_cannot_be(tmp_path, out):
    assert "--targets" in refusal(labelled(tmp_path / "a", [0, 0.25]), out, label="y")
    message = refusal(labelled(tmp_path / "b", ["a", "b"]), out, label="y", classes=["a"])
    assert "data row 1 (from 0), column 'y': the label 'b' is not in --classes" in message
    many = write(tmp_path / "c.npy", np.arange(140_000).reshape(-1, 2) + 10**6)
    assert "more than 65,536 classes" in refusal(many, out, label=-1)


def test_files_without_the_label_column(tmp_path, out):
    write(labelled(tmp_path / "raw", [1, 2]) / "calm.csv", "v\n1\n")
    assert "--background" in refusal(tmp_path / "raw", out, label="y")
    assert ingested(tmp_path / "raw", out, label="y", background=0).labels == [1, 2, 0]


@pytest.mark.parametrize("suffix", ["npy", "txt"])
def test_labels_beside_each_source(tmp_path, out, small_batches, suffix):
    def save(name, labels):
        content = labels if suffix == "npy" else "".join(f"{label}\n" for label in labels)
        write(tmp_path / f"raw/labels/{name}.{suffix}", content)

    labels = np.array(["slow wave", "awake", "rem"])[np.arange(900) // 7 % 3]
    write(tmp_path / "raw/a.npy", recording(0, 900))
    options = {"labels_from": f"labels/{{stem}}.{suffix}"}
    assert "cannot be read" in refusal(tmp_path / "raw", out, **options)
    save("a", labels[:-1])
    assert "has 899 labels" in refusal(tmp_path / "raw", out, **options)
    save("a", np.append(labels, "rem"))
    assert "has 901 labels, but the source has 900 rows" in refusal(tmp_path / "raw", out, **options)
    save("a", labels)
    got = ingested(tmp_path / "raw", out, **options)
    assert (got.names, got.labels) == (["a.npy"], labels.tolist())
    save("a", labels[::-1])
    assert "its labels have changed" in refusal(tmp_path / "raw", out, **options)


def test_ranges_of_rows(tmp_path, out, small_batches):
    for number, name in enumerate(("x/a", "y/a", "y/b")):
        write(tmp_path / f"raw/{name}.npy", recording(number, 50))

    def ranges(text):
        return {"label_ranges": write(tmp_path / "raw/ranges.csv", text)}

    for text, words in {
        "file,start,stop,label\na,1,2,1\n": "could be any of",
        "file,start,stop,label\nc,1,2,1\n": "none of them is among the sources",
        "file,start,end,label\nb,1,2,1\n": "It needs the columns",
        "file,start,stop,label\nb,3,2,1\n": "row 0 (from 0): 3 to 2 is not a range",
        "file,start_time,stop_time,label\nb,1,2,1\n": "Pass --time",
        "start,last,label\n1,50,1\n": "reaches row 50",
        "start,stop,label\n1,5,1\n4,6,2\n": "data row 4 (from 0): ranges with different labels overlap",
    }.items():
        assert words in refusal(tmp_path / "raw", out, **ranges(text))
    got = ingested(
        tmp_path / "raw", out, **ranges("file,start,stop,label\nx/a.npy,10,40,2\nb,48,50,1\nb,0,1,\n")
    )
    assert got.labels == [0] * 10 + [2] * 30 + [0] * 60 + [None] + [0] * 47 + [1, 1]


def test_ranges_of_time_by_series(tmp_path, out):
    rows = "".join(f"2024-01-0{day},{id},1\n" for day in (1, 2, 3) for id in "ab")
    source = write(tmp_path / "a.csv", "t,id,v\n" + rows)
    table = write(tmp_path / "r.csv", "series,start_time,last_time,label\nb,2024-01-02,2024-01-03,hot\n")
    got = ingested(source, out, time="t", series="id", label_ranges=table, background="fine")
    assert got.labels == ["fine"] * 4 + ["hot"] * 2
    relabel(out, "again", label_ranges=table, background="", quiet=True)
    assert contents(out).sets["again"] == [None] * 4 + ["hot"] * 2
    with pytest.raises(sw.ShardwinError, match="in another order"):
        relabel(out, "by row", label="v", quiet=True)


@pytest.fixture
def store(tmp_path, out):
    for number in range(3):
        write(tmp_path / f"raw/{number}.npy", recording(number))
        write(tmp_path / f"labels/{number}.npy", np.full(40, -number))
    ingested(tmp_path / "raw", out, label=-1)
    return out


def test_relabel_in_every_way_rewrites_no_feature(tmp_path, store):
    before, files = contents(store), files_of(store)
    table = write(tmp_path / "r.csv", "file,start,last,label\n1,0,39,4\n")
    assert relabel(store, "f", function=lambda s: np.where(s.read()[:, 0] % 2, "odd", "even")) == [
        "even",
        "odd",
    ]
    relabel(store, "files", labels_from=tmp_path / "labels/{stem}.npy")
    relabel(store, "ranges", label_ranges=table)
    relabel(store, "column", label=2, classes=[1, 0])
    assert contents(store).sets == {
        "default": before.labels,
        "f": ["even", "odd"] * 60,
        "files": [0] * 40 + [-1] * 40 + [-2] * 40,
        "ranges": [0] * 40 + [4] * 40 + [0] * 40,
        "column": before.labels,
    }
    assert {k: v for k, v in files.items() if "features" in k}.items() <= files_of(store).items()
    assert len(list(store.glob("parts/*/labels*"))) == 5
    assert list(contents(store, before.version).sets) == ["default"]
    assert verify(store).version == before.version + 4


def test_a_relabel_that_fails_leaves_nothing(store):
    files = files_of(store)
    for name, options, words in [
        ("default", {"label": 2}, "--replace"),
        ("a", {}, "just one of"),
        ("a", {"function": lambda series: [1]}, "0.npy: the function must return 40 labels"),
        ("a", {"function": lambda series: series.read()[:, 0] / 2}, r"row 1 \(from 0\).*not a whole number"),
        ("a", {"function": lambda series: series.time()}, "no time"),
    ]:
        with pytest.raises(sw.ShardwinError, match=words):
            relabel(store, name, **options)
    assert files_of(store) == files


def test_added_labels_survive_appends_and_replacements(tmp_path, store):
    relabel(store, "ones", function=lambda series: np.ones(series.rows))
    write(tmp_path / "raw/3.npy", recording(3))
    got = ingested(tmp_path / "raw", store)
    assert got.sets["ones"] == [1] * 120 + [None] * 40 and "relabel" in got.notes
    write(tmp_path / "raw/1.npy", recording(1, 5))
    with pytest.warns(sw.ShardwinWarning, match="lost their labels in 'ones'"):
        got = ingested(tmp_path / "raw", store, replace=True)
    assert got.sets["ones"] == [1] * 40 + [None] * 5 + [1] * 40 + [None] * 40
    relabel(store, "ones", function=lambda series: np.ones(series.rows, bool), replace=True)
    assert contents(store).sets["ones"] == [True] * 125
