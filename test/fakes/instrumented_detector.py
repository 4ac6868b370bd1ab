"""The detector node with fault injection, controlled by environment variables.

FAKE_DELAY_S: seconds added to each inference.
FAKE_FAILS_ON: the number, from 1, of the inference that raises.
FAKE_FREEZES: the watchdog timeout in seconds. If it is set, the added delay holds the GIL.
FAKE_FOXY: if set, rclpy appears to have neither lifecycle nodes nor a wait set.

SIGUSR1 prints the fake pycuda's allocation count and context count.
"""

import ctypes
import itertools
import os
import signal
import sys

from edgeyolo_core.backends.registry import BACKENDS
from edgeyolo_ros.cli import main
from edgeyolo_ros.nodes.common import rclpy_compatibility, runner


class InstrumentedBackend(BACKENDS["onnxruntime"]):
    inference_counter = itertools.count(1)

    def infer(self, images):
        if next(self.inference_counter) == int(os.environ.get("FAKE_FAILS_ON", 0)):
            raise RuntimeError("injected accelerator failure")
        candidates = super().infer(images)
        print("inferring", flush=True)
        # Sleep in C, where Python cannot interrupt it, as in real inference. PyDLL does not release the GIL.
        library_class = ctypes.PyDLL if "FAKE_FREEZES" in os.environ else ctypes.CDLL
        library_class(None).usleep(int(float(os.environ.get("FAKE_DELAY_S", 0)) * 1e6))
        return candidates


def print_gpu_usage(*_):
    cuda = sys.modules["pycuda.driver"]
    print("GPU usage:", len(cuda.memory), cuda.count_open_contexts(), flush=True)


signal.signal(signal.SIGUSR1, print_gpu_usage)
if "FAKE_FREEZES" in os.environ:
    runner.WATCHDOG_TIMEOUT_S = float(os.environ["FAKE_FREEZES"])
if "FAKE_FOXY" in os.environ:
    sys.modules["rclpy.lifecycle"] = None
    rclpy_compatibility.HAS_WAIT_SET = False
BACKENDS["onnxruntime"] = InstrumentedBackend
sys.exit(main(sys.argv[1:]))
