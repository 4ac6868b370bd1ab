import json
import subprocess
import sys

import cv2
import pytest

pytest.importorskip("rclpy")
torch = pytest.importorskip("torch")

from edgeyolo_core.model_zoo.registry import STARTER_FILE

SEQUENTIAL = "ours, sequential"
RECTANGULAR = "conventional, rectangular input"


def run_bench(directory, *arguments):
    """Run one round of one part. Return its stdout, its metrics by subject name, and its summary values by label."""
    command = [sys.executable, "-m", "edgeyolo_ros", "bench", "--rounds", "1", "--json", "b.json", *arguments]
    output = subprocess.check_output(command, text=True, cwd=directory)
    (part,) = json.loads((directory / "b.json").read_text())["parts"]
    rows = {row["contender"]: row for row in part["contests"][0]["rows"]}
    return output, rows, {metric["what"]: metric["value"] for metric in part["findings"]}


def test_bench_overhead_reports_simulated_objects_in_table_json_and_plot(tmp_path):
    output, rows, summary = run_bench(tmp_path, "--parts", "overhead", "--seconds", "0.3", "--plot", "b.png")
    assert [rows[name]["detections"] for name in ("echo", "ours", SEQUENTIAL, "conventional")] == [0, 100, 100, 100]
    ratio = rows["ours"]["p50_ms"][0] / rows["echo"]["p50_ms"][0]
    assert summary["p50 latency, ours / echo"] == ratio
    assert "simulated 0 ms; 1280x720 raw" in output
    assert f" {ratio:.2f}" in output
    assert cv2.imread(str(tmp_path / "b.png")).std() > 10


def test_bench_edgeyolo_compares_equal_workloads_and_reports_each_speedup(tmp_path):
    # A fifth of the default network's cost, at the conventional node's input size.
    torch.save({**torch.load(STARTER_FILE.with_suffix(".pt")), "size_wh": [640, 640]}, tmp_path / "small.pt")
    options = ["--checkpoint", "small.pt", "--seconds", "0.3", "--camera", "640x128"]
    _, rows, summary = run_bench(tmp_path, "--parts", "edgeyolo", *options)
    assert [name for name, row in rows.items() if row["imports_torch"]] == ["conventional", RECTANGULAR]
    assert rows["ours"]["detections"] == rows[SEQUENTIAL]["detections"] == rows["bare network"]["detections"] >= 4
    assert rows[RECTANGULAR]["detections"] == pytest.approx(rows["ours"]["detections"], abs=1)
    rates_hz = {name: row["saturated_hz"][0] for name, row in rows.items()}
    assert summary == {
        "Speedup over the conventional node": rates_hz["ours"] / rates_hz["conventional"],
        "  from the input shape": rates_hz[RECTANGULAR] / rates_hz["conventional"],
        "  from the backend": rates_hz[SEQUENTIAL] / rates_hz[RECTANGULAR],
        "  from the pipeline": rates_hz["ours"] / rates_hz[SEQUENTIAL],
        "Speedup in INT8 over the conventional node": rates_hz["ours in INT8"] / rates_hz["conventional"],
        "Speedup from the input shape in our node": rates_hz["ours"] / rates_hz["ours at 640x640"],
        "Saturated rate, ours / bare network": rates_hz["ours"] / rates_hz["bare network"],
    }
