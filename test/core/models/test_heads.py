import math

import pytest

torch = pytest.importorskip("torch")

from fixtures.heads import build_head, create_cell_grid
from fixtures.networks import create_randomized_network

LN2 = math.log(2)
LN3 = math.log(3)


@pytest.mark.parametrize(
    ("name", "level", "expected_box"),
    [
        # The sigmoids of ln 3, 0 and ln 2 are 3/4, 1/2 and 2/3. Each case uses the second anchor of its level.
        ("yolov4", 0, [(1.2 * 0.75 - 0.1 + 2) * 8, 1.5 * 8, 2 * 19, 36]),
        ("yolov4", 1, [(1.1 * 0.75 - 0.05 + 2) * 16, 1.5 * 16, 2 * 76, 55]),
        ("yolov4", 2, [(1.05 * 0.75 - 0.025 + 2) * 32, 1.5 * 32, 2 * 192, 243]),
        ("yolov4_tiny", 0, [(1.05 * 0.75 - 0.025 + 2) * 16, 1.5 * 16, 2 * 37, 58]),
        ("yolov7", 0, [(2 * 0.75 - 0.5 + 2) * 8, 1.5 * 8, 16 / 9 * 19, 36]),
        ("yolov7_e6e", 3, [(2 * 0.75 - 0.5 + 2) * 64, 1.5 * 64, 16 / 9 * 739, 380]),
    ],
)
def test_anchor_based_head_decodes_box_relative_to_cell_and_anchor(name, level, expected_box):
    head = build_head(name)
    outputs = [torch.zeros(1, 21, 128 // stride, 192 // stride) for stride in head.strides]
    outputs[level][0, 7:14, 1, 2] = torch.tensor([LN3, 0, LN2, 0, LN3, -LN3, LN2])
    rows = head.decode(head.flatten_outputs(outputs), create_cell_grid(head, (128, 192))).to_tensor()[0]
    assert rows[rows[:, 4].argmax()].tolist() == pytest.approx([*expected_box, 3 / 4, 1 / 4, 2 / 3])


def test_task_aligned_head_decodes_side_as_expected_distance_from_cell_center():
    head = build_head("ppyoloe_s")
    raw = torch.full((1, 84, 70), -50.0)
    # Left 1, top between 2 and 3, right 16, bottom 0; in the cell of stride 16 whose center is (24, 8).
    raw[0, 65, [1, 17 + 2, 17 + 3, 34 + 16, 51, 69]] = 0
    rows = head.decode(raw, create_cell_grid(head, (64, 64))).to_tensor()[0]
    left, top, right, bottom = 24 - 16, 8 - 40, 24 + 256, 8
    expected = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, 1, 0, 0.5]
    assert rows[65].tolist() == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("name", ["edgeyolo_nano", "yolov7_tiny", "yolov4_tiny", "ppyoloe_s"])
def test_remap_classes_preserves_boxes_and_mapped_class_scores(name):
    network = create_randomized_network(name)
    images = 255 * torch.rand(1, 3, 64, 96)
    before = network.predict(images)
    network.remap_classes([2, None, 0, 2])
    after = network.predict(images)
    torch.testing.assert_close(after[..., [0, 1, 2, 3, 4, 5, 7, 8]], before[..., [0, 1, 2, 3, 4, 7, 5, 7]])
    assert not torch.allclose(after[..., 6], before[..., 6], atol=0.01)
    assert network.class_count == 4
