import os
import subprocess
import sys

from fixtures.nvidia import get_fake_tensorrt_pythonpath
from fixtures.paths import ROOT


def test_gpu_suite_passes_with_fake_tensorrt(tmp_path):
    """Catch bugs in the GPU tests themselves before they run on a real GPU."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment.update(PYTHONPATH=get_fake_tensorrt_pythonpath(), FAKE_TENSORRT="8.5.2.2", FAKE_ABORTS="1")
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "test/gpu", "-n0", "--no-skips", f"--basetemp={tmp_path}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, "deselected" in result.stdout) == (0, False), result.stdout
