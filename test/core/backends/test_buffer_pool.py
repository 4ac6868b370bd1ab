import numpy as np

from edgeyolo_core.backends.buffer_pool import BufferPool


def test_lease_array_reuses_memory_only_after_last_view_is_dropped():
    pool = BufferPool()
    view = pool.lease_array((2, 8, 8, 3))[0]
    view[:] = 7
    other = pool.lease_array((2, 8, 8, 3))
    assert not np.shares_memory(view, other)
    address = view.ctypes.data
    del view
    assert pool.lease_array((2, 8, 8, 3)).ctypes.data == address


def test_lease_array_finds_idle_array_among_other_shapes():
    pool = BufferPool()
    arrays = [pool.lease_array((1, side, side, 3)) for side in (8, 16, 32)]
    addresses = [array.ctypes.data for array in arrays]
    del arrays
    assert [pool.lease_array((1, side, side, 3)).ctypes.data for side in (8, 16, 32)] == addresses
