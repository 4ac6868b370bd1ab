import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from edgeyolo_core import UserError
from edgeyolo_core.backends.openvino_backend import load_multi_output_graph

pytest.importorskip("openvino")


def test_signal_is_handled_after_detectors_are_closed_in_creation_order(spot_model):
    program = (
        "import gc, signal, sys, numpy; from edgeyolo_core import Detector\n"
        "detectors = [Detector(sys.argv[1], backend='openvino', input_size='64x64') for _ in range(2)]\n"
        "[detector.warm_up() for detector in detectors]\n"
        "while detectors: detectors.pop(0).close(); gc.collect()\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('handled'))\n"
        "signal.raise_signal(signal.SIGUSR1)"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", program, spot_model], env=environment, capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"handled\n")


def test_failed_inference_raises_user_error_with_one_thread():
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["length"])] for name in "xy")
    addend = numpy_helper.from_array(np.float32([1, 2]), "addend")
    graph = helper.make_graph([helper.make_node("Add", ["x", "addend"], ["y"])], "sum", inputs, outputs, [addend])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    run_graph = load_multi_output_graph(model, "the graph", threads=1)
    with pytest.raises(UserError, match="OpenVINO cannot run the graph"):
        run_graph(np.float32([1, 2, 3]))
