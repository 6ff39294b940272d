"""`Recipe`: its public arguments and methods."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shardwin.corpus.stats import Stats
from shardwin.dataset import WindowDataset
from shardwin.errors import ShardwinError, listing, printable
from shardwin.inference.new_data import NewData, new_dataset
from shardwin.inference.newest import NewestWindow
from shardwin.inference.preparation import Preparation
from shardwin.ingest.upkeep.functions import SeriesFunction
from shardwin.plan.rule import named_targets
from shardwin.plan.window import Label, Window
from shardwin.store.schema import ClassName
from shardwin.training.logits import corrected_logits

_NONSENSE = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError)


class Recipe:
    """All that turns raw data into a model's input as in training, from `WindowDataset.recipe`.

    A recipe holds ingest's settings, the columns in their order, the classes, the window, the dtype, the statistics and
    the shifts of `correct_logits`. It needs no store, and holds no code: neither functions nor a `transform`.

    Examples:
        >>> corpus = sw.open("corpus.zarr")
        >>> sw.WindowDataset(corpus, 64, 32, normalize=corpus.stats()).recipe().save("recipe.json")
        >>> recipe = sw.Recipe.load("recipe.json")
        >>> tuple(recipe(np.zeros((100, 8))).shape)
        (1, 64, 8)
    """

    _preparation: Preparation

    def __init__(self) -> None:
        raise ShardwinError(
            "A recipe comes from a dataset's recipe(), from Recipe.load or from Recipe.from_dict."
        )

    @classmethod
    def _of(cls, data: WindowDataset) -> "Recipe":
        dtype = str(data._options.dtype).removeprefix("torch.")
        # By way of its document, so that a recipe that is saved and loaded is the very same.
        return cls.from_dict(
            Preparation.of(data._pipeline.planner, dtype, data._options.normalize).to_document()
        )

    @property
    def columns(self) -> list[str]:
        """The names of the columns of `x`, in their order."""
        return list(map(self._preparation.shown, self._preparation.columns))

    @property
    def classes(self) -> list[ClassName]:
        """The label of each class id of the window's first `Label`. It is empty if there is none."""
        sets = self._preparation.schema.label_sets
        labels = [each for each in named_targets(self.window).values() if isinstance(each, Label)]
        return next(
            (list(own.classes) for each in labels for own in sets if each.name in (None, own.name)), []
        )

    @property
    def window(self) -> Window:
        """The training's window, without a random offset."""
        return self._preparation.window

    @property
    def stats(self) -> Stats | None:
        """The statistics that scale `x`."""
        return self._preparation.normalize

    @property
    def functions(self) -> list[str]:
        """The added columns whose functions must be passed again to make `x` from raw data."""
        return self._preparation.functions_for(self._preparation.columns)

    def __call__(
        self,
        rows: Any,
        *,
        columns: Sequence[Any] | None = None,
        series: str | int | None = None,
        functions: Mapping[str, SeriesFunction] | None = None,
        mask: bool = False,
    ) -> Any:
        """Return `x` of the window that ends with the last of some rows, as a batch of one on the CPU.

        Args:
            rows: A data frame or a dict of columns, which go by name and may have others beside them. Or an array or a
                tensor of (rows, columns), with the features of the sources or the columns of `x`.
            columns: The names of the columns, if they have none or others.
            series: Whose rows they are, for statistics by series.
            functions: The function of each added column that the rows lack, by its name. It is given all the rows.
            mask: Whether to return `(x, mask)`, with the mask that `info` has for padding and for `nan="mask"`.
        """
        return self._newest(rows, columns, series, functions, mask)

    def dataset(
        self,
        data: Any,
        batch_size: int | None = 256,
        *,
        columns: Sequence[Any] | None = None,
        series: str | Sequence[str] | None = None,
        functions: Mapping[str, SeriesFunction] | None = None,
        reader: Callable[[str], Any] | None = None,
        ingest: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> WindowDataset:
        """Return the windows of new data in order, with the training's columns, class ids and scaling.

        Labels and stored targets that the data lacks are left out of the batches.

        Args:
            data: A corpus; files, folders, patterns or URLs; or one or a list of data frames or of arrays. Files and
                frames are ingested into a temporary store, which lasts as long as the dataset.
            batch_size: Windows in a batch.
            columns: The names of the columns of arrays or of a corpus, if they have none or others.
            series: For statistics by series, whose rows each new series has, if its own name does not say so.
            functions: The function of each added column, by its name. `Recipe.functions` lists those that are needed.
            reader: The function that read the training files, if `ingest` was given one.
            ingest: Keywords of `ingest` that differ from the training's, such as {"delimiter": ";"}.
            **options: Arguments of `WindowDataset`, such as `info` and `device`, or of `Window`, such as `stride`,
                `cover` and `target`.

        Examples:
            >>> recipe = sw.WindowDataset(sw.open("corpus.zarr"), 64, 32).recipe()
            >>> [tuple(x.shape) for x in recipe.dataset(np.zeros((100, 8)), stride=32, cover=True)]
            [(3, 64, 8)]
        """
        given = {**(ingest or {}), **({"reader": reader} if reader else {})}
        new = NewData(data, columns, series, functions, given)
        return new_dataset(self._preparation, new, {"batch_size": batch_size, **options})

    def correct_logits(self, logits: Any) -> torch.Tensor:
        """Return logits moved to the class shares that the training corpus really has, as its dataset does.

        Args:
            logits: (..., classes); or (..., 1), for the log-odds of class 1 against class 0.
        """
        return corrected_logits(logits, self._preparation.shifts)

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as plain JSON, which a checkpoint can hold and `torch.load` opens by default."""
        return self._preparation.to_document()

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Recipe":
        """Return the recipe of a `document` that `to_dict` gave."""
        recipe = cls.__new__(cls)
        recipe.__setstate__(document)
        return recipe

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file `path`, or overwrite it, as JSON."""
        try:
            Path(path).write_text(json.dumps(self.to_dict(), indent=1))
        except OSError as error:
            raise ShardwinError(
                f"Cannot save the recipe to {printable(path)}: {error.strerror}. Give a file in a folder that you can "
                "write."
            ) from error

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Read the file `path`, which `save` wrote."""
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except (OSError, *_NONSENSE) as error:
            raise ShardwinError(
                f"Cannot load a recipe from {printable(path)}: {error}. Give a file that Recipe.save wrote."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()

    def __setstate__(self, document: Mapping[str, Any]) -> None:
        try:
            self._preparation = Preparation.from_document(document)
        except _NONSENSE as error:
            raise ShardwinError(
                f"This is no recipe ({error!r}). Pass what Recipe.to_dict returned."
            ) from error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        classes = f"; classes {listing(self.classes, 8)}" if self.classes else ""
        size = f"{self.window.length:,} rows x {len(self.columns):,} columns of {self._preparation.dtype}"
        return f"<Recipe for windows of {size}: {listing(self.columns, 5)}{classes}>"

    @cached_property
    def _newest(self) -> NewestWindow:
        return NewestWindow(self._preparation)
