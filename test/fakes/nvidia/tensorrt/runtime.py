"""Engine deserialization, and execution on a stream."""

import os
import sys
import weakref

import numpy as np
import onnx
from pycuda import driver

from . import precision_emulation
from .api_types import IS_WEAKLY_TYPED, get_device_tag, log_error

loaded_dla_cores = []


class _OwnedObject(driver.ContextBoundObject):
    """An object that must be freed before the `owner` that created it."""

    def __init__(self, owner):
        super().__init__()
        self._owner = weakref.ref(owner)
        self._logger = owner._logger

    def __del__(self):
        super().__del__()
        if self.is_created and self._owner() is None and not sys.is_finalizing():
            driver.faults.append(f"{type(self).__name__} outlived the object that created it")


class Runtime(driver.ContextBoundObject):
    def __init__(self, logger):
        super().__init__()
        self._logger = logger
        self.DLA_core = -1

    num_DLA_cores = property(lambda self: 2 if IS_WEAKLY_TYPED else 0)

    def deserialize_cuda_engine(self, serialized_engine):
        if os.environ.get("FAKE_FAULT") == "load memory":
            log_error(self._logger, "1: [defaultAllocator.cpp::allocate::20] Cuda Runtime (out of memory)")
            return None
        loaded_dla_cores.append(self.DLA_core)
        if not serialized_engine.startswith(get_device_tag()):
            log_error(self._logger, "Serialization assertion failed. Version tag does not match.")
            return None
        return ICudaEngine(self, serialized_engine[len(get_device_tag()) :])


class ICudaEngine(_OwnedObject):
    def __init__(self, runtime, content):
        super().__init__(runtime)
        self._session = precision_emulation.create_session(content)
        self._nodes = [node for node in onnx.load_model_from_string(content).graph.node if node.name]
        self._tensors = {tensor.name: tensor for tensor in (*self._session.get_inputs(), *self._session.get_outputs())}

    def get_tensor_shape(self, name):
        input_shape = tuple(self._tensors["images"].shape)
        if name == "images":
            return input_shape
        return self._session.run([name], {"images": np.zeros(input_shape, np.uint8)})[0].shape

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext(_OwnedObject):
    profiler = None

    def __init__(self, engine):
        super().__init__(engine)
        self._addresses = {}

    def set_tensor_address(self, name, memory):
        assert type(memory) is int
        self._addresses[name] = memory
        return name in self._owner()._tensors

    def execute_async_v3(self, stream_handle):
        driver.require_context()
        session = self._owner()._session
        tensors = self._owner()._tensors
        if unbound := [name for name in tensors if not driver.is_allocated(self._addresses.get(name))]:
            log_error(self._logger, f"Address is not set for tensor {unbound[0]}.")
            return False
        if os.environ.get("FAKE_FAULT") == "execute":
            log_error(self._logger, "Cuda Runtime (an illegal memory access was encountered)")
            return False
        if os.environ.get("FAKE_FAULT") == "capture" and driver.streams[stream_handle].captured is not None:
            self._has_pending_error = True
            log_error(self._logger, "Cuda Runtime (operation not permitted when stream is capturing)")
            return False
        if vars(self).pop("_has_pending_error", False):
            log_error(self._logger, "Cuda Runtime (operation failed due to a previous error during capture)")
            return False
        image, output = tensors.values()
        source, target = (self._addresses[name] for name in tensors)

        def run_network(content):
            pixels = content.reshape(image.shape)
            if os.environ.get("FAKE_FAULT") == "swapped channels":
                pixels = pixels[..., ::-1].copy()
            return session.run([output.name], {image.name: pixels})[0].reshape(-1).view(np.uint8)

        driver.enqueue_kernel(stream_handle, run_network, source, int(np.prod(image.shape)), target)
        if self.profiler is not None:
            assert self.profiler._is_initialized
            for node in self._owner()._nodes:
                self.profiler.report_layer_time(node.name, 3.0 if node.op_type == "Conv" else 1.0)
        return True
