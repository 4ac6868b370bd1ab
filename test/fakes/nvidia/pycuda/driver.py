"""A strict fake of `pycuda.driver`.

A stream executes its operations only on synchronization, and until then their targets hold NaN. Every call requires a
current context on its thread. An error that cannot be raised, as in a destructor, is appended to `faults`.

Environment variables:
    FAKE_GPU: The GPU's name. If it is empty, there is no GPU.
    FAKE_FAULT: With "out of memory", every allocation fails.
    FAKE_ABORTS: If set, the process aborts at exit on a current context, a leak or a fault.
"""

import atexit
import enum
import itertools
import os
import threading
import weakref

import numpy as np

faults = []
memory = {}
streams = weakref.WeakValueDictionary()
calling_thread_names = set()
_context_depth = {}
_addresses = itertools.count(1 << 40, 1 << 32)
_is_initialized = False


class Error(Exception):
    pass


class LogicError(Error):
    pass


class MemoryError(Error):
    pass


class event_flags(enum.IntFlag):
    BLOCKING_SYNC = 1
    DISABLE_TIMING = 2


def has_current_context():
    return _context_depth.get(threading.current_thread(), 0) > 0


def require_context():
    if not has_current_context():
        raise LogicError("invalid device context - no currently active context?")
    calling_thread_names.add(threading.current_thread().name)


def count_open_contexts():
    return sum(_context_depth.values())


class ContextBoundObject:
    """An object that must be created and freed while the context is current."""

    is_created = False

    def __init__(self):
        require_context()
        self.is_created = True

    def __del__(self):
        if self.is_created and not has_current_context():
            faults.append(f"{type(self).__name__} was freed without a current context")


def init():
    global _is_initialized
    if os.environ.get("FAKE_GPU") == "":
        raise Error("cuInit failed: no CUDA-capable device is detected")
    _is_initialized = True


class Device:
    def __init__(self, index):
        if not _is_initialized:
            raise LogicError("cuDeviceGet failed: initialization error")

    def name(self):
        return os.environ.get("FAKE_GPU", "Xavier")

    def compute_capability(self):
        return 7, 2

    def retain_primary_context(self):
        return Context()


class Context:
    def push(self):
        thread = threading.current_thread()
        _context_depth[thread] = _context_depth.get(thread, 0) + 1

    def pop(self):
        require_context()
        _context_depth[threading.current_thread()] -= 1


class Stream(ContextBoundObject):
    def __init__(self, flags=0):
        super().__init__()
        self.handle = next(_addresses)
        self.pending = []
        self._completed_count = 0
        self.captured = None
        streams[self.handle] = self

    def synchronize(self):
        self._create_barrier()()

    def submit_write(self, target, read_source):
        """Enqueue or capture a write of `read_source()` to `target`. This method is not part of pycuda's API."""
        if self.captured is not None:
            self.captured.append((target, read_source))
            return
        if not any(target is queued for queued, _ in self.pending):
            # All bits set is NaN in FP32.
            target[:] = 255
        self.pending.append((target, read_source))

    def _create_barrier(self):
        """Return a function that executes the operations that are pending now."""
        if self.captured is not None:
            raise LogicError("operation not permitted when stream is capturing")
        barrier_count = self._completed_count + len(self.pending)

        def execute_pending():
            require_context()
            while self._completed_count < barrier_count:
                self._completed_count += 1
                target, read_source = self.pending.pop(0)
                np.copyto(target, read_source())

        return execute_pending


class Event(ContextBoundObject):
    def __init__(self, flags=0):
        super().__init__()
        self._execute_pending = require_context

    def record(self, stream):
        require_context()
        self._execute_pending = stream._create_barrier()

    def synchronize(self):
        self._execute_pending()


class DeviceAllocation(ContextBoundObject):
    def __init__(self, size):
        super().__init__()
        self._address = next(_addresses)
        memory[self._address] = np.zeros(size, np.uint8)

    def __int__(self):
        return self._address

    def __del__(self):
        super().__del__()
        if self.is_created:
            if any(target is memory[self._address] for stream in streams.values() for target, _ in stream.pending):
                faults.append("memory was freed before a pending write to it")
            del memory[self._address]


class PagelockedHostAllocation(DeviceAllocation):
    def __init__(self, shape, dtype):
        super().__init__(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self.__array_interface__ = memory[self._address].view(dtype).reshape(shape).__array_interface__


def _raise_if_out_of_memory(function_name):
    if os.environ.get("FAKE_FAULT") == "out of memory":
        raise MemoryError(f"{function_name} failed: out of memory")


def mem_get_info():
    require_context()
    return (1 << 34) - sum(block.nbytes for block in memory.values()), 1 << 34


def mem_alloc(size):
    _raise_if_out_of_memory("cuMemAlloc")
    return DeviceAllocation(size)


def pagelocked_empty(shape, dtype):
    _raise_if_out_of_memory("cuMemHostAlloc")
    return np.asarray(PagelockedHostAllocation(shape, dtype))


def memcpy_htod(device, host):
    require_context()
    np.copyto(memory[int(device)], np.frombuffer(host, np.uint8))


def memcpy_htod_async(device, host, stream):
    host_bytes, device_bytes = _resolve_copy_buffers(host, device)
    stream.submit_write(device_bytes, lambda: host_bytes)


def memcpy_dtoh_async(host, device, stream):
    host_bytes, device_bytes = _resolve_copy_buffers(host, device)
    stream.submit_write(host_bytes, lambda: device_bytes)


def _resolve_copy_buffers(host, device):
    require_context()
    if not isinstance(host.base, PagelockedHostAllocation):
        raise LogicError("an asynchronous copy needs page-locked memory")
    return memory[int(host.base)], memory[int(device)]


# The next three functions are not part of pycuda's API. The fake TensorRT uses them.
def is_allocated(address):
    return address in memory


def read_memory(address, size):
    assert memory[address].size == size
    return memory[address].copy()


def enqueue_kernel(stream_handle, function, source, size, target):
    streams[stream_handle].submit_write(memory[target], lambda: function(read_memory(source, size)))


def _abort_on_leak():
    if os.environ.get("FAKE_ABORTS") and (count_open_contexts() or faults or memory):
        os.write(2, f"PyCUDA ERROR: the context stack was not empty, or memory leaked: {faults}\n".encode())
        os.abort()


# Exit handlers run in reverse order, so this one runs after those of the importing code.
atexit.register(_abort_on_leak)
