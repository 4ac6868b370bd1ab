"""The sequence protocol and the equality of result types that store one array for each field."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from dataclasses import fields
from itertools import islice
from typing import Any, ClassVar, Generic, Iterator, Sequence, TypeVar, overload

import numpy as np

_RowT = TypeVar("_RowT")
_ArraysT = TypeVar("_ArraysT", bound="ParallelArrays[Any]")

_MAX_REPR_ROWS = 6


class ArrayRecord:
    """Base class of a dataclass with array fields. `==` compares all values and returns one bool; NaN equals NaN."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_are_equal(getattr(self, field.name), getattr(other, field.name)) for field in fields(self))


class ParallelArrays(ArrayRecord, ABC, Generic[_RowT]):
    """Base class of a dataclass whose array fields have one row for each object.

    Iteration and an integer index give rows. A slice, a boolean mask or a list of indices gives the same class.
    """

    _COLUMN_NAMES: ClassVar[tuple[str, ...]]
    """The fields that have one row for each object. An optional one may be None."""
    _FLAG_NAMES: ClassVar[tuple[str, ...]] = ()
    """The boolean attributes that `repr` shows if they are true."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[_RowT]: ...

    @abstractmethod
    def _get_row(self, index: int) -> _RowT: ...

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> _RowT: ...

    @overload
    def __getitem__(
        self: _ArraysT, index: slice | np.ndarray | Sequence[int | np.integer[Any] | np.bool_] | tuple[np.ndarray, ...]
    ) -> _ArraysT: ...

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int or isinstance(index, np.integer):
            return self._get_row(index)  # type: ignore[arg-type]
        return self.select_rows(index)

    def select_rows(self: _ArraysT, rows: Any) -> _ArraysT:
        """Return the rows that `rows` selects: as in NumPy, views for a slice, and copies for a mask or indices.

        Raises:
            IndexError: An index is out of range, or a mask has another length.
            TypeError: `rows` is not a slice, a boolean mask or a sequence of integers.
        """
        indices = None if type(rows) is slice else self._convert_to_indices(rows)
        # `dataclasses.replace` takes longer than indexing the arrays, and `take` is faster than fancy indexing.
        selected = object.__new__(type(self))
        values = selected.__dict__
        values.update(self.__dict__)
        for name in self._COLUMN_NAMES:
            if (column := values[name]) is not None:
                values[name] = column[rows] if indices is None else column.take(indices, 0)
        return selected

    def _convert_to_indices(self, rows: Any) -> np.ndarray:
        # `np.where` and `np.nonzero` return a tuple of one array.
        array = np.asarray(rows[0] if type(rows) is tuple and len(rows) == 1 else rows)
        if array.ndim == 1 and (type(rows) is not tuple or len(rows) == 1):
            kind = array.dtype.kind
            if kind == "b":
                if len(array) != len(self):
                    raise IndexError(f"The mask has {len(array)} elements, but there are {len(self)} detections.")
                return array.nonzero()[0]
            if kind in "iu" or not len(array):
                return array.astype(np.intp, copy=False)
        actual = f"a {array.dtype} array of shape {array.shape}" if isinstance(rows, np.ndarray) else reprlib.repr(rows)
        hint = f" To select a class, use detections[detections.names == {rows!r}]." if isinstance(rows, str) else ""
        raise TypeError(
            f"The index is {actual}, but must be an integer, a slice, a 1D boolean mask or a list of integers.{hint}"
        )

    def __repr__(self) -> str:
        lines = [f"    {row!r},\n" for row in islice(self, _MAX_REPR_ROWS)]
        if len(self) > len(lines):
            lines.append(f"    ... {len(self) - len(lines)} more\n")
        flags = "".join(f", {name}=True" for name in self._FLAG_NAMES if getattr(self, name))
        rows = "\n" + "".join(lines) if lines else ""
        return f"{type(self).__name__}([{rows}]{flags})"


def format_vector(values: np.ndarray, decimal_count: int) -> str:
    """Return the one-dimensional `values` as a list with `decimal_count` decimals."""
    return "[" + ", ".join(f"{value:.{decimal_count}f}" for value in values.tolist()) + "]"


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, (np.ndarray, float)) and isinstance(second, (np.ndarray, float)):
        return np.array_equal(first, second, equal_nan=True)
    return not (isinstance(first, np.ndarray) or isinstance(second, np.ndarray)) and bool(first == second)
