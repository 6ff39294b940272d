"""HDF5 bit fields that do not fill their bytes. PyTables 3.12 and newer write booleans so.

h5py has no conversion from them to integers. HDF5 itself widens them to full bit fields, which have the bytes of an
unsigned integer. This module needs h5py, so it is imported late.
"""

from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t
from numpy.typing import NDArray


class Attributes(h5py.AttributeManager):  # type: ignore[misc]
    """The attributes of an HDF5 node. `Attributes(node)` stands in for `node.attrs`."""

    def __getitem__(self, name: str) -> Any:
        stored = self.get_id(name)
        if stored.get_type().get_class() != h5t.BITFIELD:
            return super().__getitem__(name)
        values = np.empty(stored.shape, stored.dtype)
        stored.read(values, _widened(stored.get_type()))
        return values[()]


class Dataset(h5py.Dataset):  # type: ignore[misc]
    """One whose values and attributes may be such fields."""

    @property
    def attrs(self) -> Attributes:
        return Attributes(self)

    def __getitem__(self, index: Any) -> Any:
        if self.id.get_type().detect_class(h5t.BITFIELD) and self.shape and not self.dtype.hasobject:
            return self._read_widened(index)
        return super().__getitem__(index)

    def _read_widened(self, index: slice | tuple[slice, ...]) -> NDArray[Any]:
        slices = index if isinstance(index, tuple) else (index,)
        slices += (slice(None),) * (self.ndim - len(slices))
        axes = [range(length)[each] for length, each in zip(self.shape, slices, strict=True)]
        shape = tuple(map(len, axes))
        values = np.empty(shape, self.dtype)
        if values.size:
            chosen = self.id.get_space()
            starts = tuple(axis.start for axis in axes)
            chosen.select_hyperslab(starts, shape, tuple(axis.step for axis in axes))
            self.id.read(h5s.create_simple(shape), chosen, values, _widened(self.id.get_type()))
        return values


def _widened(kind: Any) -> Any:
    """Return the same layout in memory, with each bit field filling its bytes."""
    match kind.get_class():
        case h5t.BITFIELD:
            order = "BE" if kind.get_order() == h5t.ORDER_BE else "LE"
            return getattr(h5t, f"STD_B{8 * kind.get_size()}{order}")
        case h5t.ARRAY:
            return h5t.array_create(_widened(kind.get_super()), kind.get_array_dims())
        case h5t.COMPOUND:
            record = h5t.create(h5t.COMPOUND, kind.get_size())
            for member in range(kind.get_nmembers()):
                widened = _widened(kind.get_member_type(member))
                record.insert(kind.get_member_name(member), kind.get_member_offset(member), widened)
            return record
    return kind
