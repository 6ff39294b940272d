"""Making a view again, from the steps that it recorded."""

import warnings
from collections.abc import Sequence
from typing import Any

from shardwin.corpus.corpus import Corpus
from shardwin.corpus.series import Series
from shardwin.corpus.view import Step, View
from shardwin.errors import ShardwinWarning
from shardwin.store.read.snapshot import open_snapshot


def at_version(view: View, version: int) -> View:
    """Return the view that the same selections, splits and unions give on another version of the store."""
    assert view.snapshot.storage is not None
    whole = Corpus(View.whole(open_snapshot(view.snapshot.storage, version)))
    with warnings.catch_warnings(action="ignore", category=ShardwinWarning):
        return _replay(whole, view.steps)._view


def _replay(whole: Corpus, steps: Sequence[Step]) -> Corpus:
    corpus = whole
    for method, args, keywords, taken in steps:
        if method == "|":
            corpus |= _replay(whole, args)
            continue
        if method == "select" and args[0] is not None:
            args = (_without_later_series(corpus, args[0]), *args[1:])
        result = getattr(corpus, method)(*args, **keywords)
        if method == "kfold":
            result = [side for fold in result for side in fold]
        corpus = result if taken is None else result[taken]
    return corpus


def _without_later_series(corpus: Corpus, wanted: Sequence[Any]) -> list[Any]:
    """Return a selection without the series that this version lacks, as a mask or a filter would have made it."""
    names = {each.name for each in corpus.series}
    items = [item.name if isinstance(item, Series) else item for item in wanted]
    known = {*names, *(each.name for each in corpus._view.snapshot.roster.gone)}
    return [
        item for item in items if (item in known if isinstance(item, str) else item < len(names))
    ] or items
