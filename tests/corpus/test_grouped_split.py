"""`split(group=)` keeps the series with one id on one side."""

import pickle

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import ingest
from tests.ingest.helpers import write

SUBJECTS = ["ann", "b,o", "c@1", "d#2", 'e"', "f"]


def store(folder, days=3, **options):
    """The feature is the subject's number. The clock is set back once a day."""
    quoted = [name.replace('"', '""') for name in SUBJECTS]
    rows = [
        f'"{name}",{site},{t},{number}\n'
        for number, name in enumerate(quoted)
        for site in "xy"
        for t in (5, 6, 1)
    ]
    for day in range(days):
        if not (path := folder / f"raw/{day}.csv").exists():
            write(path, "subject,site,t,v\n" + "".join(rows) + "\n" * day)
    ingest(folder / "raw", folder / "s", time="t", time_reset="split", features="v", quiet=True, **options)
    return sw.open(folder / "s")


def subjects(view):
    return {int(view.read(each)[0, 0]) for each in view.series}


@pytest.mark.parametrize("series", ["subject", 0, "site,subject"])
def test_a_group_stays_on_one_side(tmp_path, series):
    corpus = store(tmp_path, series=series)
    for group, together in ((None, True), (False, False)):
        views = corpus.split(0.67, 0.33, by="series", group=group)
        train, val = ({tuple(each.metadata.values()) for each in view.series} for view in views)
        assert train.isdisjoint(val) == together
    for seed in range(3):
        train, val = corpus.split(0.67, 0.33, group="subject", seed=seed)
        assert subjects(train).isdisjoint(subjects(val)) and len(subjects(val)) == 2
        assert train.rows + val.rows == corpus.rows
    assert pickle.loads(pickle.dumps(val)).series == val.series
    later = store(tmp_path, days=4, series=series)
    assert subjects(later.split(0.67, 0.33, by="series", group="subject", seed=seed)[1]) == subjects(val)


def test_a_store_whose_sources_do_not_name_their_id_column(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.read.reader.SourceReader.facts", {})
    train, val = store(tmp_path, series="subject").split(0.5, 0.5, group="subject")
    assert subjects(train).isdisjoint(subjects(val))


def test_groups_that_are_none(tmp_path):
    corpus = store(tmp_path, series=["subject", "site"])
    assert [len(view.series) for view in corpus.split(0.5, 0.5, group=["subject", "site"])] == [36, 36]
    for split, words in (
        (lambda: corpus.split(0.5, 0.5, group="age"), "It has 'subject', 'site'"),
        (lambda: corpus.split(0.5, 0.5, group="site", by="time"), "Leave out one of the two"),
        (lambda: corpus.split(0.3, 0.3, 0.4, group="site"), "count the values of 'site'"),
        (lambda: corpus.split(0.5, 0.5, group=3), "the name of a metadata or id column"),
        (lambda: sw.from_arrays([np.zeros(3)] * 2).split(0.5, 0.5, group="id"), "--series"),
    ):
        with pytest.raises(sw.ShardwinError, match=words):
            split()
