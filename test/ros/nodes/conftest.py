import os
from pathlib import Path

import pytest


@pytest.fixture
def layouts_directory():
    if "EDGEYOLO_MESSAGE_LAYOUTS" not in os.environ:
        pytest.skip("needs the layouts that scripts/run generates")
    return Path(os.environ["EDGEYOLO_MESSAGE_LAYOUTS"])


@pytest.fixture
def layout_environment(layouts_directory, layout):
    """The environment in which a subprocess imports vision_msgs in the test's `layout`."""
    return {
        name: value.replace(f"{layouts_directory}/humble", f"{layouts_directory}/{layout}")
        for name, value in os.environ.items()
    }


@pytest.fixture
def harness(tmp_path, spot_model):
    from fixtures.ros import NodeHarness

    node_harness = NodeHarness(tmp_path, spot_model)
    yield node_harness
    node_harness.close()
