import pytest

from edgeyolo_core.training.recipe import Recipe
from edgeyolo_core.training.run_length import RunLength, RunLengthMonitor


@pytest.mark.parametrize(
    ("settings", "steps_per_epoch", "is_pretrained", "step_count", "last_stage", "expected"),
    [
        # 150 steps at 180 s for 14 take 32.1 minutes, and 40.2 with the margin.
        ({"minutes": 3}, 56, True, 14, 3, "0.25 epochs, but fine-tuning on this dataset needs at least 150 steps."),
        ({"minutes": 3}, 56, True, 14, 3, "Set minutes=41 or epochs=3, or more"),
        ({"minutes": 3}, 1000, True, 900, 3, "at least 1000 steps. Set minutes=5 or epochs=1,"),
        ({"minutes": 3}, 56, True, 0, 1, "0 optimizer step(s)"),
        ({"minutes": 3}, 56, True, 300, 1, "before the closing stage on uncropped images. Add --resume minutes=4."),
        ({"epochs": 60}, 2, True, 120, 3, "Set epochs=75,"),
        ({"epochs": 75}, 2, True, 149, 3, "Set epochs=76,"),
        ({"epochs": 30}, 10, False, 300, 3, "random weights on this dataset needs at least 500 steps. Set epochs=50,"),
        ({"warm_up": 1}, 10, True, 600, 3, "in warm-up for 100% of the run"),
    ],
)
def test_list_problems_names_cause_and_fix(settings, steps_per_epoch, is_pretrained, step_count, last_stage, expected):
    length = RunLength(Recipe(**settings), steps_per_epoch, is_pretrained)
    (problem,) = length.list_problems(step_count, 180, last_stage)
    assert expected in problem


@pytest.mark.parametrize(("settings", "last_stage"), [({}, 3), ({"minutes": 3}, 3), ({"minutes": 3, "closing": 0}, 2)])
def test_list_problems_accepts_sufficient_run(settings, last_stage):
    assert RunLength(Recipe(**settings), 50, True).list_problems(150, 180, last_stage) == []


@pytest.mark.parametrize(("step_s", "expected_warning_steps"), [(10, [4]), (2, [10]), (0.5, [])])
def test_run_length_monitor_warns_once_and_excludes_slow_first_step(caplog, step_s, expected_warning_steps):
    monitor = RunLengthMonitor(RunLength(Recipe(minutes=3), 56, True))
    monitor.check_recipe()
    warning_steps = []
    for step in range(1, 1 + int(120 / step_s)):
        monitor.add_step(step, 60 + (step - 1) * step_s)
        warning_steps += [step] * (len(caplog.records) - len(warning_steps))
    assert warning_steps == expected_warning_steps
    assert all(f"too short: {1 + 120 // step_s} optimizer step(s)" in message for message in caplog.messages)
