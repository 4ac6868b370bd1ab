"""The ONNX parser, and the network definition that it populates."""

import weakref

import onnx
from onnx import TensorProto

from .api_types import IS_WEAKLY_TYPED, MAJOR_VERSION, DataType, LayerType

_DATA_TYPES = {
    TensorProto.FLOAT: DataType.FLOAT,
    TensorProto.FLOAT16: DataType.HALF,
    TensorProto.UINT8: DataType.UINT8,
    TensorProto.INT8: DataType.INT8,
    TensorProto.INT64: DataType.INT32 if MAJOR_VERSION < 10 else DataType.INT64,
}


class ITensor:
    def __init__(self, name, dtype):
        self.name = name
        self.dtype = dtype


class ILayer:
    # Setting any other attribute raises, as on the real bindings.
    __slots__ = ("_inputs", "_node", "_output_types", "_outputs", "name", "type")
    if IS_WEAKLY_TYPED:
        __slots__ += ("precision",)

    def __init__(self, node, tensors):
        self.name = node.name
        self._node = node
        self.type = LayerType.CONVOLUTION if node.op_type == "Conv" else LayerType.ELEMENTWISE
        self._inputs = [tensors.get(name) for name in node.input]
        self._outputs = [tensors[name] for name in node.output]
        self._output_types = {}

    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    if IS_WEAKLY_TYPED:

        def set_output_type(self, index, dtype):
            self._output_types[index] = dtype


class INetworkDefinition:
    def __init__(self, flags):
        self._flags = flags
        self._layers = []
        self._model = None
        self._parser = None

    num_layers = property(lambda self: len(self._layers))

    def get_layer(self, index):
        return self._layers[index]


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network
        self._errors = []

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def parse(self, model):
        if MAJOR_VERSION < 10 and not self._network._flags & 1:
            self._errors.append("This version of the ONNX parser only supports an explicit batch dimension.")
            return False
        model = onnx.load_model_from_string(model)
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
        values = (*graph.input, *graph.value_info, *graph.output)
        onnx_types = {value.name: value.type.tensor_type.elem_type for value in values}
        onnx_types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        tensors = {name: ITensor(name, _DATA_TYPES[onnx_type]) for name, onnx_type in onnx_types.items()}
        self._network._layers = [ILayer(node, tensors) for node in graph.node]
        self._network._model = model
        self._network._parser = weakref.ref(self)
        return True
