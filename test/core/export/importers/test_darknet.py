import json
import os
import struct

import numpy as np
import pytest

from edgeyolo_core import Detector, UserError
from edgeyolo_core.export.convert import convert_model
from edgeyolo_core.model_file.format import ModelFile
from edgeyolo_ros.cli import main
from fixtures.candidates import sort_candidates
from fixtures.cpu_backends import REFERENCE_BACKEND
from fixtures.darknet import DarknetBuilder
from fixtures.memory_limit import capture_cli_error

CFG = """[net]
width=64
height=64

[convolutional]
filters=7
size=3
stride=2
pad=1
activation=linear

[maxpool]
size=32
stride=32

[yolo]
mask=1
anchors=10,14, 23,27
classes=2
num=2
"""


@pytest.fixture
def cfg(tmp_path):
    (tmp_path / "m.cfg").write_text(CFG)
    (tmp_path / "m.weights").write_bytes(struct.pack("<iiiQ196f", 0, 2, 0, 0, *np.linspace(-1, 1, 196)))
    (tmp_path / "obj.names").write_text("cone\ncube\n")
    return tmp_path / "m.cfg"


def import_model(source, **options):
    convert_model(source, source.with_name("out.onnx"), "darknet", **options)
    return ModelFile.read(source.with_name("out.onnx"))


def test_yolo_fastest_keeps_its_accuracy_on_coco(shared_directory, tmp_path):
    pytest.importorskip("faster_coco_eval")
    model = str(tmp_path / "m.onnx")
    metrics_path = tmp_path / "s.json"
    data = shared_directory / "data"
    # Six class names in its .names file differ in spelling from the annotations.
    names = ["--classes", str(data / "models/yolox_nano/classes.txt")]
    cfg = data / "models/yolo-fastest/yolo-fastest-1.1.cfg"
    labels = data / "coco/annotations/instances_val.json"
    assert main(["export", str(cfg), "--from", "darknet", *names, "-o", model]) == 0
    assert (
        main(["eval", model, "--data", str(labels), "--json", str(metrics_path), "--backend", REFERENCE_BACKEND]) == 0
    )
    assert json.loads(metrics_path.read_text())["overall"]["AP"] == pytest.approx(13.5, abs=0.5)


@pytest.mark.parametrize(
    ("layer_name", "keys", "channels", "channel", "value"),
    [
        # Of the 2x2 block, the lower left pixel's red is the seventh channel.
        ("reorg3d", {"stride": 2}, 12, 6, 0.8),
        ("local_avgpool", {"size": 2, "stride": 2}, 3, 0, 0.4),
        ("maxpool", {"size": 2, "stride": 2}, 3, 0, 0.8),
    ],
)
def test_downsampling_layer_matches_hand_computed_box(
    tmp_path, cpu_backend, layer_name, keys, channels, channel, value
):
    network = DarknetBuilder(2, 2).add_section(layer_name, **keys).add_conv(channels, 6, 1, "linear", groups=1)
    network.add_section("yolo", anchors="10,20", classes=1, num=1)
    kernel = np.zeros((6, channels))
    kernel[2, channel] = 1
    # Shift, scale, mean and a variance that is 1e-4 with epsilon, so that the log width is value - 0.1.
    network.weights = [np.zeros(6), np.full(6, 0.01), [0, 0, 0.1, 0, 0, 0], np.full(6, 9e-5), kernel.ravel()]
    model = import_model(network.write(tmp_path / "m.cfg"), classes=("a",))
    image = np.zeros((1, 2, 2, 3), np.uint8)
    image[0, :, :, 2] = [[51, 153], [204, 0]]
    half_width = 5 * np.exp(value - 0.1)
    with Detector(model.path, backend=cpu_backend) as detector:
        assert sort_candidates(detector.backend.infer(image))[0, 0] == pytest.approx(
            [1 - half_width, -9, 1 + half_width, 11, 0.25, 0], abs=1e-3
        )


@pytest.mark.parametrize(
    ("old", "new", "fit", "nms_kind"),
    [
        ("", "", "stretch", "iou"),
        ("[net]", "[net]\nletter_box=1", "letterbox", "iou"),
        ("[yolo]", "[yolo]\nnms_kind=greedynms\nbeta_nms=0.9", "stretch", "diou"),
        ("[yolo]", "[yolo]\nnms_kind=diounms", "stretch", "diou"),
    ],
)
def test_import_darknet_reads_model_info_from_cfg(cfg, old, new, fit, nms_kind):
    cfg.write_text(CFG.replace(old, new))
    info = import_model(cfg).info
    assert (info.classes, info.default_wh, info.stride) == (("cone", "cube"), (64, 64), 64)
    assert (info.fit, info.nms_kind) == (fit, nms_kind)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CFG.replace("\n", "\r\n"),
        "# mine\n; really\n" + CFG.replace("=", " =\t").replace("27", "27,").rstrip(),
        CFG.replace("size=3\n", "size=3 # was 5\nsize=5\nxnor=0\nstopbackward=1\n"),
        CFG.replace("[convolutional]", "[conv]  # first"),
    ],
)
def test_import_darknet_ignores_cfg_formatting(cfg, text):
    expected = import_model(cfg).content
    cfg.write_bytes(text.encode())
    assert import_model(cfg).content == expected


def test_import_darknet_accepts_weights_path_with_legacy_header(cfg):
    expected = import_model(cfg).content
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(struct.pack("<iiiI", 0, 1, 0, 0) + weights.read_bytes()[20:])
    assert import_model(weights).content == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[maxpool]", "[reorg]", r"line 12: \[reorg\] is not supported"),
        ("pad=1", "pad=1\ndilation=2", r"line 10: dilation=2 in \[convolutional\] is not supported"),
        ("pad=1", "pad=1\nshare_index=0", "line 10: share_index=0 .* is not supported"),
        ("pad=1", "pad=1\nbatch_normalise=1", "line 10: .* Did you mean 'batch_normalize'"),
        ("pad=1", "pad=0", "line 5: .* Is pad=1 missing"),
        ("=linear", "=gelu", "line 10: activation=gelu .* Supported values: linear"),
        ("=linear", "=linear # last", "line 10: .* has a comment, so Darknet used a default"),
        ("filters=7", "filters=seven", "line 6: .* must be a finite number"),
        ("filters=7", "filters 7", "line 6: 'filters 7' is neither"),
        ("classes=2", "classes=3", "line 19: .* needs filters=8 in the previous layer"),
        ("mask=1", "mask=2", "line 17: .* must be from 0 to 1"),
        ("num=2", "num=3", "line 18: .* has 4 numbers, but num=3 needs 6"),
        ("num=2", "num=2\nscale_x_y=1,05", "line 21: .* period as the decimal separator"),
        ("num=2", "num=2\nnew_coords=1", "line 21: .* needs activation=logistic"),
        ("num=2", "num=2\nnms_kind=diounms\nbeta_nms=0.9", "line 22: beta_nms=0.9 .* is not supported"),
        ("[yolo]", "[route]\nlayers=-3\n[yolo]", "line 17: .* refers to layer -3, but only 2"),
        ("[yolo]", "[route]\nlayers=0,1\n[yolo]", "line 17: .* combines feature maps of different sizes"),
        ("[yolo]", "[shortcut]\nfrom=-1\nweights_type=per_feature\n[yolo]", "line 18: weights_type=per_feature"),
        ("width=64", "width=64\nchannels=1", "line 3: channels=1 .* only channels=3"),
        ("width=64", "WIDTH=64", "line 2: WIDTH=64 .* keys are lowercase"),
        ("width=64", "width=96", "multiples of 64"),
        ("width=64", "width=8256", "line 2: width=8256 .* limit of 8192"),
        ("filters=7", "filters=100001", "line 6: .* each up to 100,000"),
        ("23,27", "23,1e300", "line 18: .* each up to 100,000"),
        ("classes=2", "classes=10001", "line 19: .* limit of 10,000"),
        pytest.param("[yolo]", "[dropout]\n" * 1998 + "[yolo]", "2,001 layers, but the limit is 2,000", id="layers"),
        pytest.param("[yolo]", "#" * 10**6, "is over 1 MB", id="bytes"),
        pytest.param("[yolo]", "[route]\nlayers=-1,-1\n" * 40, "line 42: .* channel count to 114,688", id="channels"),
        pytest.param("[yolo]", "[maxpool]\nstride=2\n" * 40, "line 30: .* stride to 16,384", id="stride"),
        pytest.param("[yolo]", f"[shortcut]\nfrom={'-1,' * 2000}\n" * 40, "node count to 50,002", id="nodes"),
        (CFG[CFG.index("[yolo]") :], "", r"has no \[yolo\] layer"),
    ],
)
def test_import_darknet_rejects_invalid_or_unsupported_cfg(cfg, old, new, message):
    cfg.write_text(CFG.replace(old, new))
    with pytest.raises(UserError, match=message):
        import_model(cfg)


@pytest.mark.parametrize(
    ("edit_content", "message"),
    [
        (lambda content: content[:-4], "has 800 bytes, but m.cfg describes 804. Use the cfg"),
        (lambda content: content + bytes(4), "has 808 bytes, but m.cfg describes 804"),
        (lambda content: b"", "has 0 bytes"),
        (lambda content: content[:-4] + struct.pack("<f", np.nan), "convolution 1 of 1 has non-finite weights"),
    ],
)
def test_import_darknet_rejects_mismatched_or_non_finite_weights(cfg, edit_content, message):
    weights = cfg.with_suffix(".weights")
    weights.write_bytes(edit_content(weights.read_bytes()))
    with pytest.raises(UserError, match=message):
        import_model(cfg)


@pytest.mark.parametrize(
    ("filters", "length", "message"),
    [(90_000, 804, "but m.cfg describes 22,745,880,832"), (2, 3_000_000_000, "has 3,000,000,000 bytes, but m.cfg")],
)
def test_import_darknet_checks_weights_size_before_allocating(cfg, filters, length, message):
    cfg.write_text(CFG.replace("[yolo]", f"[conv]\nfilters={filters}\nsize=95\npad=1\n[conv]\nfilters=7\n[yolo]"))
    os.truncate(cfg.with_suffix(".weights"), length)
    assert message in capture_cli_error("export", cfg, "--from", "darknet", "-o", cfg.with_name("m.onnx"))


@pytest.mark.parametrize("file_name", ["Mon modèle.CFG", "Mon modèle.Weights"])
def test_import_darknet_ignores_case_of_file_suffixes(cfg, file_name):
    for old, new in {"m.cfg": "Mon modèle.CFG", "m.weights": "Mon modèle.Weights", "obj.names": "OBJ.NAMES"}.items():
        cfg.with_name(old).rename(cfg.with_name(new))
    assert import_model(cfg.with_name(file_name)).info.classes == ("cone", "cube")


def test_missing_weights_error_lists_other_weights_files(cfg):
    cfg.with_suffix(".weights").rename(cfg.with_name("m_best.weights"))
    with pytest.raises(UserError, match=r"needs m\.weights in its directory.* The directory contains: m_best\.weights"):
        import_model(cfg)


def test_import_darknet_rejects_ambiguous_or_mismatched_names_file(cfg):
    cfg.with_name("coco.names").write_text("person\nbicycle\n")
    with pytest.raises(UserError, match=r"coco\.names, obj\.names in its directory. Choose one"):
        import_model(cfg)
    cfg.with_suffix(".names").write_text("one\n")
    with pytest.raises(UserError, match=r"predicts 2 classes, but .*m\.names lists 1"):
        import_model(cfg)
    assert import_model(cfg, classes=("a", "b")).info.classes == ("a", "b")


def test_convert_validates_size_against_model_file_stride(cfg):
    with pytest.raises(UserError, match="multiples of 64"):
        convert_model(import_model(cfg).path, cfg.with_name("again.onnx"), size_wh=(96, 96))
    cfg.write_text(CFG.replace("=32", "=8"))
    convert_model(import_model(cfg, size_wh=(80, 48)).path, cfg.with_name("again.onnx"), size_wh=(48, 80))
    assert ModelFile.read(cfg.with_name("again.onnx")).info.default_wh == (48, 80)
