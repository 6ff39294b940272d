"""Reading the pickles in PyTorch's and pandas's files as plain records. No name in it is ever imported or called."""

import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.sources.table import SourceError

_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
}


@dataclass(frozen=True)
class StorageRef:
    key: str
    dtype: str


@dataclass(frozen=True)
class TensorRef:
    """Where a tensor lies in its storage. `offset` and `strides` count values, not bytes."""

    storage: StorageRef
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.dtype.kind == "V":
            raise SourceError("it holds a NumPy record array. Save that as .npy, or its fields as a dict.")
        if self.dtype.kind in "Mm":
            unit, count = state[-1][1][:2]
            self.dtype = np.dtype(f"{self.dtype.kind}8[{int(count)}{unit.decode()}]")
        self.dtype = self.dtype.newbyteorder(state[1])


class NumpyRef:
    """A pickled NumPy array, rebuilt from its bytes so that NumPy's own unpickling is not exposed."""

    array: NDArray[Any]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        if dtype.dtype.hasobject:
            self.array = np.fromiter(data, object).reshape(shape)
        else:
            self.array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if fortran else "C")


class Inert:
    """A stand-in for any other class or function. It only keeps its `name`, and what it was called with."""

    name = ""
    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        pass


def _tensor(storage: StorageRef, offset: int, shape: Any, strides: Any, *rest: Any) -> TensorRef:
    if any(isinstance(flags, dict) and flags.get("neg") for flags in rest):
        raise SourceError("it holds a lazily negated tensor. Save tensor.resolve_neg().")
    dtype = next((item for item in rest if isinstance(item, str)), storage.dtype)
    return TensorRef(storage, dtype, int(offset), tuple(map(int, shape)), tuple(map(int, strides)))


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any) -> NDArray[Any]:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


_STAND_INS: dict[str, Any] = {
    **{f"torch._utils._rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    **{f"torch.{name}Storage": dtype for name, dtype in _DTYPES.items()},
    **{f"torch.{dtype}": dtype for dtype in (*_DTYPES.values(), "uint16", "uint32", "uint64")},
    "torch.storage.UntypedStorage": "uint8",
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "torch.Tensor": None,
    "torch.Size": tuple,
    "torch.device": lambda *_: None,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "builtins.bytes": lambda: b"",
    "numpy.ndarray": None,
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray._reconstruct": NumpyRef,
    "numpy._core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype)[0].item(),
    "numpy._core.numeric._frombuffer": _from_buffer,
}


# The Python unpickler, because the C one sizes a table by a number in the file.
class _Unpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes], lenient: bool) -> None:
        super().__init__(file)
        self._lenient = lenient
        self.storages: dict[str, StorageRef] = {}

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        path = path.replace("torch.cuda.", "torch.")
        if path not in _STAND_INS:
            if self._lenient:
                return type("Inert", (Inert,), {"name": path})
            raise SourceError(
                f"it holds a {path!r}. Only dense tensors of real numbers, NumPy arrays, and dicts, tuples "
                "and lists of them are read, because loading other objects could run code. Save just those."
            )
        found = _STAND_INS[path]
        # A fresh wrapper, or the pickle could set attributes on what all files share.
        return (lambda *arguments: found(*arguments)) if callable(found) else found

    def persistent_load(self, pid: Any) -> StorageRef:
        if pid[0] != "storage" or any(pid[5:]):
            raise SourceError("it holds a model or a storage view. Load it, and save its tensors in a dict.")
        return self.storages.setdefault(str(pid[2]), StorageRef(str(pid[2]), str(pid[1])))


def load(file: IO[bytes], lenient: bool = False) -> tuple[Any, dict[str, StorageRef]]:
    """The next pickle in `file`, and the storages that it refers to. If `lenient`, other objects are `Inert`."""
    unpickler = _Unpickler(file, lenient)
    return unpickler.load(), unpickler.storages
