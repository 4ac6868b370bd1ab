"""A restricted unpickler for torch.save's pickles. Tensors become inert records, and no global is imported."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from dataclasses import dataclass
from typing import IO, Any, Callable

import numpy as np

# NumPy has no bfloat16, so its bits are read as uint16. No other storage type has this dtype.
BFLOAT16_BITS = np.dtype("<u2")

_STORAGE_DTYPES: dict[str, np.dtype] = {
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": BFLOAT16_BITS,
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
    "ByteStorage": np.dtype("u1"),
    "IntStorage": np.dtype("<i4"),
    "LongStorage": np.dtype("<i8"),
    "BoolStorage": np.dtype("?"),
}
_TORCH_DTYPE_NAMES = ("float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64", "bool")
_SCALAR_TYPE_CODES = ("f2", "f4", "f8", "i4", "i8", "b1")


class ForbiddenGlobalError(pickle.UnpicklingError):
    """The pickle refers to a global that is not allow-listed. The message is its qualified name."""


class UnsupportedContentError(ValueError):
    """The file is well formed, but contains a value that no EdgeYOLO checkpoint has."""

    def __init__(self, reason: str = "it has a tensor that is not a plain array of numbers") -> None:
        super().__init__(reason)


class _Immutable:
    def __setstate__(self, state: Any) -> None:
        """Reject pickle's BUILD opcode, which could replace attributes after their validation."""
        raise pickle.UnpicklingError(f"BUILD is not allowed on {type(self).__name__}")


@dataclass(frozen=True, eq=False)
class _Global(_Immutable):
    """What an allow-listed global resolves to, so that the pickle never holds a real class or function."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return _CONSTRUCTORS[self.name](*arguments)


@dataclass(frozen=True)
class StorageRecord(_Immutable):
    """A reference to the data of a tensor, which the file stores under `key`."""

    key: str
    dtype: np.dtype
    element_count: int


@dataclass(frozen=True, eq=False)
class TensorRecord(_Immutable):
    """A view within the bounds of `storage`. `offset` and `strides` are in elements."""

    storage: StorageRecord
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class RecordUnpickler(pickle.Unpickler):
    """Unpickles `file` with an allow-list of globals. After `load`, `storages` has every referenced storage by key."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, StorageRecord] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Return an inert replacement for the global `module.name`.

        Raises:
            UnsupportedContentError: The global is an unsupported storage or tensor type.
            ForbiddenGlobalError: Any other global that is not allow-listed.
        """
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified_name in _CONSTRUCTORS:
            return _Global(qualified_name)
        if module in ("torch", "torch.cuda") and name in (*_STORAGE_DTYPES, *_TORCH_DTYPE_NAMES, "Tensor"):
            return name
        if module.partition(".")[0] == "torch" and (name.endswith("Storage") or name.startswith("_rebuild_")):
            raise UnsupportedContentError
        raise ForbiddenGlobalError(qualified_name)

    def persistent_load(self, persistent_id: Any) -> StorageRecord:
        """Validate the storage reference `persistent_id`, and return its record.

        Raise `pickle.UnpicklingError` if it is invalid.
        """
        # The device is ignored. The format before torch 1.6 adds a sixth item, which is None since torch 0.4.
        tag, storage_type, key, _, element_count, *view = persistent_id
        if tag != "storage" or type(key) is not str or not _is_index(element_count) or any(view):
            raise pickle.UnpicklingError("invalid storage reference")
        return self.storages.setdefault(key, StorageRecord(key, _STORAGE_DTYPES[storage_type], element_count))


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _create_tensor_record(storage: Any, offset: Any, shape: Any, strides: Any, *options: Any) -> TensorRecord:
    """Validate the arguments of torch's `_rebuild_tensor`, and return them as a record.

    `options` are requires_grad, the backward hooks, and the flags of a lazily negated or conjugated view.
    """
    shape = tuple(shape)
    strides = tuple(strides)
    if not (isinstance(storage, StorageRecord) and len(shape) == len(strides) <= 32):
        raise pickle.UnpicklingError("invalid tensor storage or rank")
    if not all(map(_is_index, (offset, *shape, *strides))):
        raise pickle.UnpicklingError("invalid tensor offset, shape or strides")
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if all(shape) and last_index >= storage.element_count:
        raise pickle.UnpicklingError("a tensor exceeds its storage")
    if any(options[2:]):
        raise UnsupportedContentError
    return TensorRecord(storage, offset, shape, strides)


class _ScalarType:
    """Replaces numpy.dtype, whose __setstate__ is not safe for untrusted input."""

    def __init__(self, type_code: Any, *_: Any) -> None:
        if type_code not in _SCALAR_TYPE_CODES:
            raise UnsupportedContentError("it has a NumPy value that is not a number")
        self.type_code = type_code

    def __setstate__(self, state: Any) -> None:
        """Ignore `state`, which only repeats the byte order of the machine."""


def _decode_scalar(scalar_type: _ScalarType, data: bytes) -> Any:
    return np.frombuffer(data, f"<{scalar_type.type_code}").item()


def _encode_bytes(text: str, encoding: str) -> bytes:
    """Pickle protocol 2 stores bytes as Latin-1 text."""
    if encoding != "latin1":
        raise ForbiddenGlobalError("_codecs.encode")
    return str.encode(text, encoding)


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": _encode_bytes,
    "builtins.bytearray": bytearray,
    "builtins.complex": complex,
    "builtins.set": set,
    "collections.Counter": dict,
    # Not dict: a state_dict has a `_metadata` attribute.
    "collections.OrderedDict": OrderedDict,
    # Official files store their AP as NumPy scalars, pickled under the module name of NumPy 1 or 2.
    "numpy.dtype": _ScalarType,
    "numpy.core.multiarray.scalar": _decode_scalar,
    "numpy._core.multiarray.scalar": _decode_scalar,
    "torch.Size": tuple,
    "torch.device": lambda device_type, *_: device_type,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor": _create_tensor_record,
    "torch._utils._rebuild_tensor_v2": _create_tensor_record,
}
