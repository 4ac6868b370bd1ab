"""Reads a file written by torch.save into NumPy arrays: without torch, without running its code, in bounded memory."""

from __future__ import annotations

import io
import math
import resource
import zipfile
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Mapping

import numpy as np

from edgeyolo_core.common.errors import UserError
from edgeyolo_core.models.checkpoints.restricted_unpickler import (
    BFLOAT16_BITS,
    ForbiddenGlobalError,
    RecordUnpickler,
    TensorRecord,
    UnsupportedContentError,
)

MAX_CHECKPOINT_BYTES = 10_000_000_000
# The maximum ratio of decoded size to file size. torch does not compress, and recompressed weights shrink by 10%.
MAX_EXPANSION = 4
MAX_DEPTH = 32

# Python objects are larger than their pickles.
_MEMORY_MARGIN_BYTES = 256 << 20
_STATM_PATH = Path("/proc/self/statm")
_ZIP_SIGNATURE = b"PK\x03\x04"
# The magic number and protocol version that start a file in the format before torch 1.6.
_LEGACY_HEADER = (0x1950A86A20F9469CFC6C, 1001)
_SCALAR_TYPES = (type(None), bool, int, float, complex)


def read_torch_file(path: Path) -> Any:
    """Return the object saved at `path`, with each tensor as a writable, C-contiguous array.

    bfloat16 tensors are converted to float32.

    Raises:
        UserError: The file is corrupt, exceeds a size limit, or contains anything but tensors, numbers and text.
    """
    file_size = path.stat().st_size
    if file_size > MAX_CHECKPOINT_BYTES:
        raise UserError(
            f"{path} has {file_size:,} bytes, but a checkpoint may have {MAX_CHECKPOINT_BYTES:,} at most. "
            "Check the path."
        )
    max_bytes = min(MAX_EXPANSION * file_size, MAX_CHECKPOINT_BYTES)
    try:
        # The storages and the arrays that are copied from them are in memory together.
        with open(path, "rb") as file, _limit_memory(2 * max_bytes + _MEMORY_MARGIN_BYTES):
            is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
            file.seek(0)
            content, buffers = _read_zip_format(file, max_bytes) if is_zip else _read_legacy_format(file)
            if _compute_expanded_size(content, {}, 0) > max_bytes:
                raise MemoryError
            return replace_values(content, TensorRecord, lambda record: _create_array(record, buffers))
    except ForbiddenGlobalError as error:
        raise UserError(
            f"{path} needs {str(error)!r:.100} to be unpickled, and code from a checkpoint is never run. "
            "An EdgeYOLO checkpoint contains only tensors, numbers and text."
        ) from error
    except UnsupportedContentError as error:
        raise UserError(f"{path} is not an EdgeYOLO checkpoint: {error}.") from error
    except MemoryError as error:
        raise UserError(
            f"{path} unpacks to over {MAX_EXPANSION} times its size, or memory ran out. Use it as training saved it."
        ) from error
    except Exception as error:  # pickle and zipfile raise almost any exception type for corrupt input.
        raise UserError(f"{path} is not a PyTorch checkpoint, or is truncated. Copy or download it again.") from error


def is_native_checkpoint(content: Any) -> bool:
    """Return whether `content`, from `read_torch_file`, was written by this package and not by the official code."""
    format_name = content.get("format") if isinstance(content, dict) else None
    # An array would be compared element by element.
    return isinstance(format_name, str) and format_name == "edgeyolo_ros"


def is_yolox_checkpoint(content: Any) -> bool:
    """Return whether `content`, from `read_torch_file`, was written by Megvii's YOLOX."""
    tensors = content.get("model") if isinstance(content, dict) else None
    return isinstance(tensors, dict) and "head.cls_preds.0.bias" in tensors


def find_non_finite_key(tensors: Mapping[str, Any]) -> str | None:
    """Return the first key in `tensors` whose array or CPU tensor has a NaN or an infinity."""
    return next((key for key, tensor in tensors.items() if not np.isfinite(np.asarray(tensor)).all()), None)


def replace_values(content: Any, value_type: type, convert: Callable[[Any], Any]) -> Any:
    """Copy the nested containers in `content`, applying `convert` to each `value_type`. Shared values stay shared."""
    copies: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        if not isinstance(value, (value_type, dict, list, tuple, set)):
            return value
        if id(value) not in copies:
            if isinstance(value, dict):
                # A pickle can shadow the methods of an OrderedDict with attributes.
                copies[id(value)] = {copy_value(key): copy_value(item) for key, item in dict.items(value)}
            elif isinstance(value, (list, tuple, set)):
                copies[id(value)] = type(value)(map(copy_value, value))
            else:
                copies[id(value)] = convert(value)
        return copies[id(value)]

    return copy_value(content)


def _read_zip_format(file: IO[bytes], max_bytes: int) -> tuple[Any, dict[str, bytes]]:
    """Return the unpickled object and the bytes of each storage."""
    with zipfile.ZipFile(file) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > max_bytes:
            raise MemoryError
        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
            raise UnsupportedContentError("its byte order is not little-endian")
        # A corrupt pickle should fail its CRC before it is interpreted.
        unpickler = RecordUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
        content = unpickler.load()
        return content, {key: archive.read(f"{root}/data/{key}") for key in unpickler.storages}


def _read_legacy_format(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    """Return the unpickled object and the bytes of each storage, from the format before torch 1.6.

    It has five pickles (magic number, version, system, object, storage keys), then each storage's length and bytes.
    """
    try:
        header = tuple(RecordUnpickler(file).load() for _ in _LEGACY_HEADER)
    except (MemoryError, ForbiddenGlobalError):
        # Plain text can parse as an opcode with a huge length, or as a global.
        header = ()
    if header != _LEGACY_HEADER:
        raise ValueError("no torch.save header")
    RecordUnpickler(file).load()
    unpickler = RecordUnpickler(file)
    content = unpickler.load()
    buffers = {}
    for key in RecordUnpickler(file).load():
        element_count = int.from_bytes(file.read(8), "little")
        buffers[key] = file.read(element_count * unpickler.storages[key].dtype.itemsize)
    return content, buffers


def _create_array(record: TensorRecord, buffers: dict[str, bytes]) -> np.ndarray:
    storage = record.storage
    elements = np.frombuffer(buffers[storage.key], storage.dtype)
    if len(elements) != storage.element_count:
        raise ValueError(f"storage {storage.key} has {len(elements)} elements instead of {storage.element_count}")
    strides = [stride * elements.itemsize for stride in record.strides]
    array = np.lib.stride_tricks.as_strided(elements[record.offset :], record.shape, strides).copy()
    if storage.dtype == BFLOAT16_BITS:
        array = array.astype(np.uint32)
        array <<= np.uint32(16)
        return array.view(np.float32)
    return array


@contextmanager
def _limit_memory(additional_bytes: int) -> Iterator[None]:
    """Let the process allocate at most `additional_bytes` more inside the block.

    A few bytes of a pickle can request any amount of memory, for example with bytearray(n) or a large memo index.
    """
    previous = resource.getrlimit(resource.RLIMIT_DATA)
    if _STATM_PATH.exists():
        limit = int(_STATM_PATH.read_text().split()[5]) * resource.getpagesize() + additional_bytes
        if previous[0] == resource.RLIM_INFINITY or limit < previous[0]:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, previous)


def _compute_expanded_size(value: Any, sizes: dict[int, int], depth: int) -> int:
    """Return the approximate size of `value` in bytes if nothing were shared. `sizes` caches the results by id.

    A tensor counts by its shape, because with stride 0 one stored element fills a tensor of any shape.
    """
    if depth > MAX_DEPTH:
        raise UnsupportedContentError(f"its values are nested over {MAX_DEPTH} deep")
    if isinstance(value, TensorRecord):
        return math.prod(value.shape) * value.storage.dtype.itemsize
    if isinstance(value, (str, bytes, bytearray)):
        return len(value)
    if isinstance(value, _SCALAR_TYPES):
        return 1
    if not isinstance(value, (dict, list, tuple, set)):
        raise UnsupportedContentError("it has a value that is not a tensor, a number, text or a container")
    if id(value) not in sizes:
        items = chain(value, dict.values(value)) if isinstance(value, dict) else value
        sizes[id(value)] = 1 + sum(_compute_expanded_size(item, sizes, depth + 1) for item in items)
    return sizes[id(value)]
