"""`edgeyolo export`: convert a model to an ONNX model file, optionally in FP16 or INT8."""

from __future__ import annotations

import argparse

import onnx

from edgeyolo_core.common.atomic_write import check_writable, create_temporary_directory
from edgeyolo_core.common.detector_settings import PRECISIONS
from edgeyolo_core.common.errors import UserError
from edgeyolo_core.common.paths import expand_user_path
from edgeyolo_core.common.settings import DEFAULT_MAX_AP_LOSS
from edgeyolo_core.export.convert import CONVERTERS, convert_model, validate_destination, write_model
from edgeyolo_core.export.dla_lint import lint_for_dla
from edgeyolo_core.export.fp16 import convert_to_fp16
from edgeyolo_core.model_file.class_name_files import read_class_names
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_core.model_zoo.registry import resolve_model_path
from edgeyolo_ros.verbs.flags import StoreOnce, parse_size_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the source, output, class name, size and precision flags to `parser`."""
    parser.add_argument(
        "source", metavar="SOURCE", help="A native or official checkpoint, a model name, a model file, or see --from."
    )
    parser.add_argument(
        "-o", "--out", metavar="FILE", type=expand_user_path, required=True, help="The .onnx file to write."
    )
    parser.add_argument(
        "--from",
        dest="source_format",
        choices=list(CONVERTERS),
        help="The project that SOURCE comes from: a .cfg with its .weights beside it for darknet, else an ONNX file.",
    )
    parser.add_argument("--classes", metavar="FILE", type=expand_user_path, help="Class names, one per line.")
    parser.add_argument("--size", metavar="WxH", help="The default input size; ideally the training size.")
    parser.add_argument("--precision", choices=PRECISIONS, help="Default: the source's. TensorRT runs fp32 in fp16.")
    parser.add_argument(
        "--data",
        action=StoreOnce,
        type=expand_user_path,
        help="For int8: a labeled dataset for calibration and evaluation.",
    )
    parser.add_argument(
        "--max-ap-loss",
        metavar="AP",
        type=float,
        help=f"For int8: the maximum loss in AP points; default {DEFAULT_MAX_AP_LOSS}.",
    )


def run_command(arguments: argparse.Namespace) -> int:
    """Write the model file, print its summary and, for FP32, its DLA compatibility, and return 0."""
    _validate_arguments(arguments)
    options = (
        arguments.source_format,
        read_class_names(arguments.classes) if arguments.classes else None,
        parse_size_flag("--size", arguments.size),
    )
    source_path = resolve_model_path(arguments.source)
    if arguments.precision is None:
        convert_model(source_path, arguments.out, *options)
    else:
        validate_destination(source_path, arguments.out)
        check_writable(arguments.out)
        with create_temporary_directory() as temporary_directory:
            converted_path = temporary_directory / source_path.with_suffix(".onnx").name
            convert_model(source_path, converted_path, *options)
            write_model(_convert_precision(ModelFile.read(converted_path), arguments), source_path, arguments.out)

    model = ModelFile.read(arguments.out)
    width, height = model.info.default_wh
    class_count = len(model.info.classes)
    tile_text = f", tiles of {model.info.tile} pixels" if model.info.tile else ""
    print(
        f"Wrote {arguments.out}: {model.info.origin}, {class_count} {'classes' if class_count > 1 else 'class'}, "
        f"{'fixed at' if model.fixed_wh else 'default size'} {width}x{height}{tile_text}, {model.precision}, "
        f"{len(model.content) / 1e6:.1f} MB."
    )
    if model.precision == "fp32":
        problems = lint_for_dla(model.to_onnx((model.fixed_batch or 1, height, width, 3)))
        if problems:
            print(
                f"Layers of its convolutional subgraph outside the DLA limits: {len(problems)}. First: {problems[0]}."
            )
        else:
            print("Its convolutional subgraph is within the limits of a Jetson's DLA.")
    return 0


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix.lower() != ".onnx":
        raise UserError(f"The output is {arguments.out}, but a model file's name must end in .onnx.")
    if arguments.precision == "int8" and not arguments.data:
        raise UserError(
            "int8 needs --data: a labeled dataset that resembles the camera's images, to calibrate and evaluate."
        )
    if arguments.precision != "int8" and (arguments.data or arguments.max_ap_loss is not None):
        raise UserError("--data and --max-ap-loss are for --precision int8. Add that flag, or omit them.")
    if not 0 <= (arguments.max_ap_loss or 0) < 100:
        raise UserError(f"--max-ap-loss is {arguments.max_ap_loss}, but must be from 0 to under 100 points of AP.")


def _convert_precision(model: ModelFile, arguments: argparse.Namespace) -> onnx.ModelProto:
    if model.precision != "fp32" and (model.precision, arguments.precision) != ("fp16", "fp16"):
        raise UserError(f"{arguments.source} is in {model.precision}. Give the FP32 model that it was converted from.")
    if model.precision == arguments.precision:
        return model.to_onnx(None)
    return convert_to_fp16(model) if arguments.precision == "fp16" else _quantize_to_int8(model, arguments)


def _quantize_to_int8(model: ModelFile, arguments: argparse.Namespace) -> onnx.ModelProto:
    # Imported here, because a robot that only converts models may not have their dependencies.
    from edgeyolo_core.datasets.loader import check_output_outside_dataset, read_dataset
    from edgeyolo_core.evaluation.int8_layer_selection import quantize_within_ap_loss

    dataset = read_dataset(arguments.data)
    dataset.raise_on_errors()
    check_output_outside_dataset(dataset, arguments.out)
    max_ap_loss = DEFAULT_MAX_AP_LOSS if arguments.max_ap_loss is None else arguments.max_ap_loss
    result = quantize_within_ap_loss(model.path, dataset, max_ap_loss)
    print(
        f"AP on {result.evaluated_image_count} images: {result.fp32_ap:.2f} in FP32 and {result.int8_ap:.2f} in INT8, "
        f"a loss of {result.fp32_ap - result.int8_ap:.2f}. "
        f"Convolutions kept in float, of {result.convolution_count}: {result.float_convolution_count} for TensorRT and "
        f"{result.cpu_float_convolution_count} for the CPU."
    )
    return result.model
