import numpy as np
import pytest

from edgeyolo_core.labeling.zero_shot.calibration import label_candidates
from edgeyolo_core.labeling.zero_shot.candidates import Candidates, select_candidates

CLASSES = ("cone", "cube")
CONE, CUBE = 0, 1


def create_box(index):
    return [20 * index, 0, 20 * index + 10, 10]


def create_frame(*rows):
    """Return the candidates for rows of box, score, class id and, optionally, embedding."""
    xyxy, scores, class_ids, *embeddings = map(np.array, zip(*sorted(rows, key=lambda row: -row[1])))
    embeddings = embeddings[0] if embeddings else np.empty((len(rows), 0))
    return Candidates(xyxy.astype(np.float32), np.log(scores / (1 - scores)), class_ids, embeddings.astype(np.float16))


def list_boxes(detections):
    return sorted((name, xyxy) for xyxy, name, *_ in detections.iter_rows())


def test_same_score_is_box_ignored_or_rejected_depending_on_best_scores_of_its_class():
    typical = create_frame((create_box(0), 0.5, CONE), (create_box(1), 0.12, CUBE))
    doubtful = create_frame((create_box(0), 0.045, CONE), (create_box(1), 0.045, CUBE), (create_box(2), 0.01, CONE))
    labels, _ = label_candidates([typical] * 5 + [doubtful], CLASSES, {})
    assert list_boxes(labels[0].boxes) == [("cone", create_box(0)), ("cube", create_box(1))]
    assert list_boxes(labels[-1].boxes) == [("cube", create_box(1))]
    assert list_boxes(labels[-1].ignored) == [("cone", create_box(0))]
    assert list_boxes(labels[-1].rejected) == [("cone", create_box(2))]


def test_class_with_only_low_scores_has_no_boxes_unless_its_threshold_is_given():
    frames = [create_frame((create_box(0), 0.4, CONE), (create_box(1), 0.04, CUBE), (create_box(2), 0.01, CUBE))] * 50
    labels, calibrations = label_candidates(frames, CLASSES, {})
    assert [item.is_found for item in calibrations] == [True, False]
    assert (labels[0].boxes.names, labels[0].ignored.names, labels[0].rejected.names) == (["cone"], [], ["cube"])
    labels, _ = label_candidates(frames, CLASSES, {"cube": 0.03})
    assert list_boxes(labels[0].boxes) == [("cone", create_box(0)), ("cube", create_box(1))]


def test_rare_class_is_found_among_many_frames_of_noise():
    frames = [create_frame((create_box(0), 0.02, CONE))] * 500 + [create_frame((create_box(1), 0.4, CONE))]
    labels, _ = label_candidates(frames, CLASSES, {})
    assert [len(item.boxes) for item in labels] == [0] * 500 + [1]


def test_rare_class_has_higher_threshold():
    exemplar, background = create_frame((create_box(0), 0.4, CONE)), create_frame((create_box(0), 0.003, CONE))
    weak = create_frame((create_box(0), 0.08, CONE))
    assert len(label_candidates([weak] + [exemplar] * 5, CLASSES, {})[0][0].boxes) == 1
    assert len(label_candidates([weak] + [exemplar] * 5 + [background] * 200, CLASSES, {})[0][0].boxes) == 0


def test_nested_box_is_kept_only_with_similar_score_or_another_class():
    outer = ([0, 0, 90, 90], 0.5, CONE)
    frame = create_frame(outer, (create_box(0), 0.4, CONE), (create_box(1), 0.2, CONE), (create_box(2), 0.2, CUBE))
    (labels,), _ = label_candidates([frame], CLASSES, {})
    assert list_boxes(labels.boxes) == [("cone", create_box(0)), ("cone", outer[0]), ("cube", create_box(2))]


def test_prompt_that_mostly_matches_objects_of_another_class_is_not_found():
    contested = create_frame((create_box(0), 0.3, CONE), (create_box(0), 0.13, CUBE))
    uncontested = create_frame((create_box(0), 0.12, CUBE))
    assert label_candidates([uncontested], CLASSES, {})[1][CUBE].is_found
    assert not label_candidates([contested] * 10 + [uncontested], CLASSES, {})[1][CUBE].is_found


def test_similarity_to_exemplars_outweighs_text_score():
    exemplar = create_frame((create_box(0), 0.4, CONE, [1, 0]))
    other = create_frame((create_box(0), 0.02, CONE, [0.99, 0.141]), (create_box(1), 0.1, CONE, [0.6, 0.8]))
    labels, _ = label_candidates([exemplar] * 5 + [other], CLASSES, {})
    assert list_boxes(labels[-1].boxes) == [("cone", create_box(0))]


def test_single_exemplar_does_not_suppress_other_views():
    frame = create_frame((create_box(0), 0.6, CONE, [1, 0]), (create_box(1), 0.12, CONE, [0.8, 0.6]))
    (labels,), _ = label_candidates([frame], CLASSES, {})
    assert len(labels.boxes) == 2


def test_object_gets_one_class_and_its_parts_and_groups_are_not_ignored_regions():
    frame = create_frame(
        ([0, 0, 10, 10], 0.5, CONE),
        ([0, 0, 10, 11], 0.2, CUBE),
        ([2, 2, 5, 5], 0.045, CONE),
        ([0, 0, 40, 40], 0.045, CONE),
        ([50, 50, 60, 60], 0.5, CUBE),
    )
    (labels,), _ = label_candidates([frame], CLASSES, {})
    assert list_boxes(labels.boxes) == [("cone", [0, 0, 10, 10]), ("cube", [50, 50, 60, 60])]
    assert len(labels.ignored) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("embedding_size", [0, 4])
def test_frames_without_candidates_have_no_labels(embedding_size):
    frame = select_candidates(np.full((3, 4), 0.5), np.full((3, 2), -20.0), np.ones((3, embedding_size)), (64, 48), 0.5)
    (labels,), calibrations = label_candidates([frame], CLASSES, {})
    assert (len(labels.boxes), len(labels.ignored), len(labels.rejected)) == (0, 0, 0)
    assert not any(item.is_found for item in calibrations)


def test_select_candidates_scales_clips_and_suppresses_within_each_class():
    cxcywh = np.array([[0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.52], [1, 0.25, 0.5, 0.5], [2, 2, 0.1, 0.1]])
    logits = np.array([[0, -20], [-1, -3], [-2, -20], [1, 1]], float)
    candidates = select_candidates(cxcywh, logits, np.eye(4), (200, 100), 0.5)
    assert candidates.xyxy == pytest.approx(np.array([[50, 25, 150, 75], [150, 0, 200, 50], [50, 24, 150, 76]]))
    assert (candidates.class_id.tolist(), candidates.embeddings.argmax(1).tolist()) == ([0, 0, 1], [0, 2, 1])
