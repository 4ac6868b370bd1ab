import pytest

from edgeyolo_core.survey.keyframe_filter import KeyframeFilter

# A keyframe with a box, a carried frame with a box, and an empty frame.
FLOW_VARIANCES = {"K": [0.0], "c": [2.0], ".": []}


@pytest.mark.parametrize(
    ("frames", "expected_indices"),
    [
        pytest.param("K..K.", [0, 1, 2, 3, 4], id="no interval"),
        pytest.param("Kcc......Kcc", [0, 3, 6, 9], id="missed detections"),
        pytest.param("KccK..Kcc...", [0, 3, 6, 9], id="box lost by optical flow"),
        pytest.param("KccKK..", [0, 3, 4, 5, 6], id="restart without interval"),
    ],
)
def test_accept_frame_accepts_only_keyframes(frames, expected_indices):
    keyframe_filter = KeyframeFilter()
    indices = [index for index, frame in enumerate(frames) if keyframe_filter.accept_frame(FLOW_VARIANCES[frame])]
    assert indices == expected_indices
