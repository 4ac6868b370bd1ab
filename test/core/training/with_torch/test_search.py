import csv
import json
import math

import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core import UserError
from edgeyolo_core.training import run
from edgeyolo_core.training.recipe import read_recipe_overrides
from edgeyolo_core.training.search import SearchRange, parse_search_ranges, run_search
from edgeyolo_ros.cli import main
from fixtures.datasets import write_shapes_dataset


def read_trials(directory):
    return list(csv.DictReader((directory / "trials.csv").read_text().splitlines()))


def test_parse_search_ranges_separates_ranges_from_other_arguments():
    ranges, remaining = parse_search_ranges(
        ["rate=1e-4..0.01", "model=../a..b.pt", "batch=2..9", "mosaic=0..1", "hue=0.1"]
    )
    assert remaining == ["model=../a..b.pt", "hue=0.1"]
    assert [search_range.interpolate_value(0.25) for search_range in ranges] == [0.0003162, 4, 0.25]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("mosaic=1..0", "not a valid range"),
        ("mosaic=0...5", "not a valid range"),
        ("mosaic=0..2", "from 0 to 1"),
        ("mosaic=1", "No search range"),
    ],
)
def test_parse_search_ranges_rejects_invalid_range(argument, message):
    with pytest.raises(UserError, match=message):
        parse_search_ranges([argument])


@pytest.mark.parametrize("other_arguments", [[], ["mosaic=0..1"]])
@pytest.mark.parametrize(("argument", "expected_key"), [("lr=0.001..0.01", "rate"), ("batch_size=2..8", "batch")])
def test_parse_search_ranges_suggests_key_for_synonym(argument, expected_key, other_arguments):
    with pytest.raises(UserError, match=f"Did you mean '{expected_key}'"):
        parse_search_ranges([argument, *other_arguments])


def test_search_converges_to_optimum_despite_failed_trials(tmp_path):
    def run_trial(_, values):
        squared_error = (math.log10(values["rate"]) + 3.5) ** 2 + (2 * values["scale_min"] - 0.6) ** 2
        return None if values["rate"] > 0.003 else 50 / (1 + squared_error)

    run_search(
        tmp_path, {"epochs": 3}, [SearchRange("rate", 1e-4, 1e-2), SearchRange("scale_min", 0.1, 1.6)], 90, run_trial
    )
    rows = read_trials(tmp_path)
    best = read_recipe_overrides(tmp_path / "best.yaml")
    assert "" in [row["AP"] for row in rows]
    assert min(float(row["AP"]) for row in rows[-6:]) > 48
    assert (best["rate"], best["scale_min"], best["epochs"]) == pytest.approx((10**-3.5, 0.3, 3), rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "search_range", "message"),
    [
        ({}, SearchRange("scale_min", 2.0, 3.0), "must not exceed scale_max"),
        ({"accumulate": 8}, SearchRange("batch", 2, 7), "must be divisible"),
    ],
)
def test_search_skips_trial_with_contradictory_values(tmp_path, caplog, overrides, search_range, message):
    with pytest.raises(UserError, match="No trial produced a score"):
        run_search(tmp_path, overrides, [search_range], 2, None)
    assert caplog.text.count(message) == 2


def test_resumed_search_equals_uninterrupted_search(tmp_path):
    ranges = [SearchRange("epochs", 20, 40), SearchRange("mosaic", 0.0, 1.0)]
    trial_overrides = []

    def run_trial(_, values):
        assert values["minutes"] == 0
        trial_overrides.append(values)
        return values["epochs"] * values["mosaic"]

    def read_files(directory):
        return {path.name: path.read_text() for path in directory.iterdir()}

    run_search(tmp_path / "uninterrupted", {"minutes": 5}, ranges, 14, run_trial)
    for trial_count in (8, 14, 3):
        run_search(tmp_path / "resumed", {"minutes": 5}, ranges, trial_count, run_trial)
    with pytest.raises(UserError, match="has no value for batch, and this command has 4"):
        run_search(tmp_path / "resumed", {"minutes": 5, "batch": 4, "workers": 2}, ranges, 20, run_trial)
    assert trial_overrides[:14] == trial_overrides[14:]
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "uninterrupted")


@pytest.mark.parametrize(("has_defaults", "expected"), [(True, ("auto", 0.003)), (False, ("adamw", 0.002))])
def test_resumed_search_keeps_defaults_of_its_first_trial(tmp_path, has_defaults, expected):
    ranges = [SearchRange("mosaic", 0.0, 1.0)]
    run_search(tmp_path, {}, ranges, 1, lambda *_: 1.0)
    if not has_defaults:
        state = json.loads((tmp_path / "search.json").read_text())
        del state["defaults"]
        (tmp_path / "search.json").write_text(json.dumps(state))
    trial_overrides = []
    for trial_count in (2, 3):
        run_search(tmp_path, {}, ranges, trial_count, lambda _, values: trial_overrides.append(values))
    assert [(values["optimizer"], values["rate"]) for values in trial_overrides] == [expected] * 2


def test_search_applies_class_defaults_and_resumes_with_other_threads(tmp_path):
    ranges = [SearchRange("mosaic", 0.0, 1.0)]
    run_search(tmp_path, {}, ranges, 1, lambda *_: 1.0)
    run_search(tmp_path, {"threads": 1}, ranges, 2, lambda _, values: 2.0 - values["flip"], classes=["left"])
    assert [row["AP"] for row in read_trials(tmp_path)] == ["1.00", "2.00"]
    assert read_recipe_overrides(tmp_path / "best.yaml")["flip"] == 0


def test_search_verb_resumes_without_repeating_finished_trials(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "convert_model", lambda *_: None)
    dataset_path = write_shapes_dataset(tmp_path / "dataset", train=4, val=2)
    output_directory = tmp_path / "out"
    arguments = [
        "search",
        "--data",
        str(dataset_path),
        "--out",
        str(output_directory),
        "size=64x64",
        "batch=4",
        "epochs=1",
        "device=cpu",
    ]
    assert main([*arguments, "rate=0.001..0.01", "--trials", "1"]) == 0
    first_trials = read_trials(output_directory)
    first_mtime_ns = (output_directory / "trial_001/last.pt").stat().st_mtime_ns
    assert main([*arguments, "rate=0.001..0.01"]) == main([*arguments, "rate=0.001..0.1", "--resume"]) == 1
    assert "Add --resume" in capsys.readouterr().err
    assert main([*arguments, "rate=0.001..0.01", "--trials", "2", "--resume"]) == 0
    assert read_trials(output_directory)[:1] == first_trials
    assert (output_directory / "trial_001/last.pt").stat().st_mtime_ns == first_mtime_ns
    assert (
        read_recipe_overrides(output_directory / "trial_002/recipe.yaml")["rate"]
        == float(read_trials(output_directory)[1]["rate"])
        != float(first_trials[0]["rate"])
    )
    (dataset_path / "labels/train/0.txt").write_text("")
    assert main([*arguments, "rate=0.001..0.01", "--resume"]) == 1
    assert "for the data's fingerprint" in capsys.readouterr().err


def test_search_verb_accepts_dataset_without_val_split(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "convert_model", lambda *_: None)
    dataset_path = write_shapes_dataset(tmp_path / "dataset", train=6, val=0)
    output_directory = tmp_path / "out"
    arguments = ["size=64x64", "batch=4", "epochs=1", "device=cpu", "rate=0.001..0.01", "--trials", "1"]
    assert main(["search", "--data", str(dataset_path), "--out", str(output_directory), *arguments]) == 0
    assert [row["trial"] for row in read_trials(output_directory)] == ["1"]


@pytest.mark.parametrize(
    ("verb", "name"), [("train", "recipe.yaml"), ("train", "events"), ("search", "trials.csv"), ("search", "trial_001")]
)
def test_verb_rejects_symlink_in_output_directory(tmp_path, capsys, verb, name):
    dataset_path = write_shapes_dataset(tmp_path / "dataset", train=4, val=2)
    (dataset_path / "run").mkdir()
    (dataset_path / "run" / name).symlink_to(tmp_path / "link_target")
    arguments = ["size=64x64", "batch=4", "epochs=1", "device=cpu"]
    if verb == "search":
        arguments += ["rate=0.001..0.01", "--trials=1"]
    assert main([verb, "--data", str(dataset_path), "--out", str(dataset_path / "run"), *arguments]) == 1
    assert f"{name} is a symbolic link" in capsys.readouterr().err
    assert not (tmp_path / "link_target").exists()
