import sys
from pathlib import Path

import pytest

# pytest has `pythonpath` only from version 7.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fixtures.loopback import restrict_dds_to_loopback

restrict_dds_to_loopback()


@pytest.fixture
def ros2(tmp_path, tmp_path_factory, monkeypatch):
    from fixtures.ros2_cli import Ros2Cli

    # Run outside the checkout, so that the installed package is used. With a shared cache, each engine is built once.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EDGEYOLO_CACHE", str(tmp_path_factory.getbasetemp() / "workspace_cache"))
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))
    cli = Ros2Cli(tmp_path)
    yield cli
    cli.close()
