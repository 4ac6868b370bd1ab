import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeyolo_core.inference.pipeline.stage_queue import StageQueue


def test_blocking_queue_delivers_every_item_of_concurrent_producers_in_order():
    queue = StageQueue(drop_oldest=False)
    item_count = 500

    def put_items(producer):
        # Two producers share each camera.
        return [dropped for index in range(item_count) for dropped in queue.put(producer % 2, (producer, index))]

    with ThreadPoolExecutor(5) as pool:
        consumed = pool.submit(lambda: [item for items in queue for item in items])
        assert list(pool.map(put_items, range(4))) == [[]] * 4
        queue.close()
    for producer in range(4):
        assert [index for source, index in consumed.result() if source == producer] == list(range(item_count))


@pytest.mark.parametrize(("discard", "expected"), [(False, [["queued"]]), (True, [])])
def test_close_wakes_every_blocked_producer_and_returns_its_item(discard, expected):
    queue = StageQueue(drop_oldest=False)
    barrier = threading.Barrier(4)
    queue.put(0, "queued")

    def put_item(item):
        barrier.wait()
        return queue.put(0, item)

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(put_item, "abc")
        barrier.wait()
        queue.close(discard)
        assert list(results) == [["a"], ["b"], ["c"]]
    assert list(queue) == expected


@pytest.mark.parametrize("timeout_s", [-1, 0, 0.01])
def test_wait_for_item_times_out_after_previous_item_was_consumed(timeout_s):
    queue = StageQueue(drop_oldest=True)
    assert queue.put(0, "old") == []
    assert queue.put(0, "new") == ["old"]
    assert queue.wait_for_item(timeout_s)
    assert next(iter(queue)) == ["new"]
    assert not queue.wait_for_item(timeout_s)
