import pytest


@pytest.fixture(scope="module")
def ros_context():
    import rclpy

    context = rclpy.Context()
    context.init(args=[])
    yield context
    context.try_shutdown()


@pytest.fixture
def start_locator(ros_context, monkeypatch):
    from edgeyolo_ros.nodes.locator import image_size_subscriber
    from edgeyolo_ros.nodes.locator import node as locator_node
    from fixtures.in_process_locator import InProcessLocator

    monkeypatch.setattr(locator_node, "DIAGNOSTICS_PERIOD_S", 0.03)
    monkeypatch.setattr(image_size_subscriber, "_DISCOVERY_TIMEOUT_S", 0.0)
    locators = []

    def create_locator(**parameters):
        locators.append(InProcessLocator(ros_context, {"wait_s": 0.05, **parameters}))
        locators[-1].publish_camera_info()
        return locators[-1]

    yield create_locator
    for locator in locators:
        locator.executor.shutdown()
        locator.node.destroy_node()
