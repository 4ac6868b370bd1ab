from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeyolo_core import UserError
from edgeyolo_core.training.recipe import Recipe, read_recipe_overrides, write_recipe
from edgeyolo_core.training.schedule import compute_learning_rate, compute_stage
from fixtures.paths import ROOT
from fixtures.text_mutations import generate_corrupt_bytes

PAPER_RECIPE = Recipe(**read_recipe_overrides(ROOT / "training/edgeyolo_coco.yaml"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("training/*.yaml")), ids=lambda path: path.name)
def test_bundled_recipe_passes_validation(path):
    overrides = read_recipe_overrides(path)
    assert overrides.items() <= asdict(Recipe(**overrides)).items()


def test_default_recipe_file_lists_every_default():
    assert read_recipe_overrides(ROOT / "training/default.yaml") == asdict(Recipe())


def test_read_recipe_overrides_parses_common_notations(tmp_path):
    (tmp_path / "r.yaml").write_bytes(b"\xef\xbb\xbfrate: 1e-3\r\npolygons: No\r\nclasses: [no, 007]\r\nminutes: 5\r\n")
    assert read_recipe_overrides(tmp_path / "r.yaml") == {
        "rate": 0.001,
        "polygons": False,
        "classes": ("no", "007"),
        "minutes": 5,
    }
    overrides = read_recipe_overrides(tmp_path / "r.yaml", ["classes=cone, traffic light", "epochs=3", "model=12"])
    assert [overrides[key] for key in ("classes", "epochs", "minutes", "model")] == [
        ("cone", "traffic light"),
        3,
        0,
        "12",
    ]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("epoch=3", "no setting 'epoch'. Did you mean 'epochs'"),
        ("epochs", "not KEY=VALUE"),
        ("epochs=2.5", "integer"),
        ("rate=0,01", "rate is '0,01', but must be a number"),
        ("rate=nan", "must be a number"),
        ("size=640", "WIDTHxHEIGHT"),
        ("size=300x300", "Try 320x320"),
        ("scale_min=3", "must not exceed scale_max"),
        ("cmbn=true", "Set accumulate=2"),
        ("late=0.95", "sum of late=0.95 and closing=0.2"),
        ("classes=[[a]]", "list of class names"),
    ],
)
def test_recipe_rejects_invalid_setting(assignment, message):
    with pytest.raises(UserError, match=message):
        Recipe(**read_recipe_overrides(None, [assignment]))


def test_read_recipe_overrides_accepts_tabs_and_blank_lines(tmp_path):
    (tmp_path / "R.YAML").write_text(" \nrate:\t1\t# peak\n\nclasses:\n  - cône\t\n")
    assert read_recipe_overrides(tmp_path / "R.YAML") == {"rate": 1.0, "classes": ("cône",)}


@given(
    generate_corrupt_bytes("rate: 0.01\nepochs: 3\nsize: 64x64\nclasses: [a, b]\ncmbn: no\nmodel: m.pt\n"),
    st.lists(
        st.sampled_from(["classes=[a, b]", "batch=4", "size=64x64", "teacher=t"]).flatmap(generate_corrupt_bytes),
        max_size=1,
    ),
)
def test_corrupt_recipe_is_rejected_or_round_trips(tmp_path_factory, content, assignments):
    path = tmp_path_factory.getbasetemp() / "any_recipe.yaml"
    path.write_bytes(content)
    # A command line cannot contain a NUL.
    for source in (
        (path, []),
        (None, [assignment.decode(errors="ignore").replace("\0", "") for assignment in assignments]),
    ):
        try:
            recipe = Recipe(**read_recipe_overrides(*source))
        except UserError:
            continue
        write_recipe(path, recipe)
        assert Recipe(**read_recipe_overrides(path)) == recipe


def test_read_recipe_overrides_rejects_unknown_key_in_file(tmp_path):
    (tmp_path / "r.yaml").write_text("mixups: 1")
    with pytest.raises(UserError, match=r"r\.yaml: There is no setting 'mixups'"):
        read_recipe_overrides(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    ("synonym", "expected_key"), [("lr", "rate"), ("lr0", "rate"), ("imgsz", "size"), ("batch_size", "batch")]
)
def test_read_recipe_overrides_suggests_key_for_synonym(tmp_path, synonym, expected_key):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"{synonym}: 1")
    expected = f"no setting '{synonym}'. Did you mean '{expected_key}'"
    with pytest.raises(UserError, match=expected):
        read_recipe_overrides(path)
    with pytest.raises(UserError, match=expected):
        read_recipe_overrides(None, [f"{synonym}=1"])


@pytest.mark.parametrize(
    ("epoch", "expected_stage", "expected_rate_fraction"),
    [
        (0, 1, 0),
        (2.5, 1, 0.25),
        (5, 1, 1),
        (145, 1, 0.525),
        (269.9, 1, 0.0568),
        (270, 2, 0.0567),
        (285, 3, 0.05),
        (300, 3, 0.05),
    ],
)
def test_schedule_matches_edgeyolo_paper(epoch, expected_stage, expected_rate_fraction):
    assert compute_stage(epoch / 300, PAPER_RECIPE) == expected_stage
    assert compute_learning_rate(epoch / 300, PAPER_RECIPE) == pytest.approx(0.005 * expected_rate_fraction, rel=0.002)


@pytest.mark.parametrize(("progress", "expected_rate"), [(0.1, 0.25), (0.2, 1), (0.6, 0.55), (0.9, 0.2125), (1, 0.1)])
def test_linear_schedule_decays_through_closing_stage(progress, expected_rate):
    recipe = Recipe(schedule="linear", rate=1, final_rate=0.1, warm_up=0.2, closing=0.2)
    assert compute_learning_rate(progress, recipe) == pytest.approx(expected_rate)


@pytest.mark.parametrize(("size_wh", "expected_wh"), [((960, 544), (576, 320)), ((640, 128), (384, 128))])
def test_compute_window_wh_scales_size_down_to_minimum(size_wh, expected_wh):
    assert Recipe(window=0.6).compute_window_wh(size_wh) == expected_wh
