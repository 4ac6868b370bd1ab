"""The inverse of export for YOLOX: recovers a trainable network from the convolutions of a model file."""

from __future__ import annotations

from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from edgeyolo_core.backends.cpu_graph import load_graph
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.export.verification import create_probe_images, describe_mismatch
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.models.checkpoints.native import Checkpoint
from edgeyolo_core.models.checkpoints.yolox_official import convert_focus_kernel
from edgeyolo_core.models.families.yolox import NETWORKS
from edgeyolo_core.models.heads.base import Predictor
from edgeyolo_core.models.layers.convolutions import Conv
from edgeyolo_core.models.network import Network

_PROBE_WH = (96, 64)


def recover_yolox_checkpoint(path: Path) -> Checkpoint:
    """Return the network of the model file at `path`, after verifying that both compute the same outputs.

    The file's batch norms are folded, so each of the network's only adds the bias, and has no statistics:
    see training/batch_norm_calibration.py.

    Raises:
        UserError: `path` is not an FP32 model file of YOLOX-Nano, -Tiny or -S.
    """
    model_file = ModelFile.read(path)
    info = model_file.info
    if model_file.precision != "fp32":
        raise UserError(f"{path} is {model_file.precision}, which cannot be trained. Give its checkpoint or FP32 file.")
    model = model_file.to_onnx(None)
    # Loading validates the graph.
    run_graph = load_graph(model, str(path))
    parameters = _read_convolution_parameters(model.graph)
    for name, spec in NETWORKS.items():
        network = Network(spec, len(info.classes)).eval()
        if not _load_folded_parameters(network, parameters):
            continue
        images = create_probe_images(model_file.fixed_batch or 1, model_file.fixed_wh or _PROBE_WH)
        with torch.no_grad():
            predictions = network.predict(torch.from_numpy(images[:1]).permute(0, 3, 1, 2).float())
        if describe_mismatch(run_graph(images)[0], predictions[0].numpy()):
            raise UserError(
                f"{path} has the convolutions of {name}, but computes other outputs. Only YOLOX with SiLU, on pixels "
                "from 0 to 255, can be trained."
            )
        return Checkpoint(name, network, info.classes, info.default_wh, info.origin, tile=info.tile)
    raise UserError(
        f"{path} cannot be trained: only model files of YOLOX-Nano, -Tiny and -S can. Give its checkpoint, such as "
        "best.pt, or use yolox-nano."
    )


def _read_convolution_parameters(graph: onnx.GraphProto) -> list[list[Tensor]]:
    """Return the kernel and bias of each convolution in graph order, with the predictors' last."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # torch deduplicates equal weights with Identity nodes.
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    # SiLU multiplies a convolution's output by its sigmoid.
    activated_names = {name for node in graph.node if node.op_type == "Mul" for name in node.input}
    nodes = [node for node in graph.node if node.op_type == "Conv"]
    nodes.sort(key=lambda node: node.output[0] not in activated_names)
    return [
        [convert_focus_kernel(torch.tensor(numpy_helper.to_array(constants[name]))) for name in names]
        for names in ([name for name in node.input[1:] if name in constants] for node in nodes)
    ]


@torch.no_grad()
def _load_folded_parameters(network: Network, parameters: list[list[Tensor]]) -> bool:
    """Copy `parameters` to `network` and return True, or return False if their shapes do not match it."""
    blocks: list[nn.Module] = []
    hooks = [
        module.register_forward_pre_hook(lambda module, _: blocks.append(module))
        for module in network.modules()
        if isinstance(module, (Conv, Predictor))
    ]
    network(torch.zeros(1, 3, 32, 32))
    for hook in hooks:
        hook.remove()
    targets = [[block.conv.weight, block.get_parameter("norm.bias")] for block in blocks if isinstance(block, Conv)]
    for predictor in (block for block in blocks if isinstance(block, Predictor)):
        targets += [list(conv.parameters()) for conv in predictor.children()]
    if _list_shapes(targets) != _list_shapes(parameters):
        return False
    for target, source in zip(targets, parameters):
        torch._foreach_copy_(target, source)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.get_buffer("running_var").fill_(1 - module.eps)
    return True


def _list_shapes(groups: list[list[Tensor]]) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in group] for group in groups]
