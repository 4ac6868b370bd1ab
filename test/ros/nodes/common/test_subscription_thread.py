import threading

import pytest

pytest.importorskip("rclpy")

from sensor_msgs.msg import Image

from edgeyolo_ros.nodes.common.subscription_thread import SubscriptionThread
from fixtures.ros import publish_until


@pytest.fixture
def subscription_thread(harness):
    thread = SubscriptionThread(harness.node)
    thread.start()
    yield thread
    assert thread.close(20)


def test_callback_runs_on_subscription_thread_and_never_on_executor(harness, subscription_thread):
    thread_names = []
    subscription_thread.create_subscription(
        Image, "image", lambda *_: thread_names.append(threading.current_thread().name), 1
    )
    publish_until(lambda: len(thread_names) >= 10, harness.create_publisher(), period_s=0.02)
    assert set(thread_names) == {"receive"}


def test_raise_if_failed_reraises_callback_exception(harness, subscription_thread):
    called = threading.Event()

    def raise_error(*_):
        called.set()
        raise ZeroDivisionError

    subscription_thread.create_subscription(Image, "image", raise_error, 1)
    subscription_thread.raise_if_failed()
    publish_until(called.is_set, harness.create_publisher(), period_s=0.02)
    assert subscription_thread.close(20)
    with pytest.raises(ZeroDivisionError):
        subscription_thread.raise_if_failed()


def test_close_returns_false_while_callback_blocks(harness, subscription_thread):
    called = threading.Event()
    released = threading.Event()

    def block_until_released(*_):
        called.set()
        released.wait()

    subscription_thread.create_subscription(Image, "image", block_until_released, 1)
    publish_until(called.is_set, harness.create_publisher(), period_s=0.02)
    assert not subscription_thread.close(0.01)
    released.set()
