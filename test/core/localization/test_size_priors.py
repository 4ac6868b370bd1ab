import numpy as np
import pytest

from edgeyolo_core import UserError
from edgeyolo_core.localization.settings import GroundSettings
from edgeyolo_core.localization.size_priors import DEFAULT_SIZES_M, get_prior_sizes
from fixtures.manual import extract_names, read_table


@pytest.mark.parametrize("value", ["Hay Bale=1x2x.5", ["", " hay bale = 1 X 2 \u00d7 0.5"], {"hay bale": [1, 2, 0.5]}])
def test_size_priors_extend_defaults_ignoring_case(value):
    sizes = get_prior_sizes(["HAY BALE", "Car", "kite"], GroundSettings(size_priors=value).size_priors)
    np.testing.assert_array_equal(sizes, [(1, 2, 0.5), (4.5, 1.8, 1.5), (np.nan,) * 3])


@pytest.mark.parametrize("item", ["car", "car=1x2", "car=1x2x0", "car=1x2xnan", "=1x2x3", "car=4,5x2x1", 7])
def test_size_priors_reject_malformed_item(item):
    with pytest.raises(UserError, match=f"contains {item!r}, but each item must be NAME=LENGTHxWIDTHxHEIGHT"):
        GroundSettings(size_priors=[item])


def test_size_priors_reject_conflicting_items():
    with pytest.raises(UserError, match="sets 'car' twice"):
        GroundSettings(size_priors=["car=1x2x3", "Car=2x2x3"])


def test_default_size_priors_match_manual():
    rows = read_table("positions.md", "Class")
    documented = {name: tuple(map(float, row[1].split("x"))) for row in rows for name in extract_names([row])}
    assert documented == DEFAULT_SIZES_M
