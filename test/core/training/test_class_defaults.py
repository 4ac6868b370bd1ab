import pytest

from edgeyolo_core.training.class_defaults import get_class_defaults


@pytest.mark.parametrize("name", ["left", "turn_right", "Left Arrow", "turnLeft", "KEEP-RIGHT"])
def test_directional_class_disables_flip_unless_it_is_set(name):
    assert get_class_defaults(["cone", name], ["epochs"]) == {"flip": 0}
    assert get_class_defaults(["cone", name], ["flip"]) == {}


def test_get_class_defaults_is_empty_for_non_directional_classes():
    assert get_class_defaults(["upright cone", "leftovers", "traffic light"], []) == {}
