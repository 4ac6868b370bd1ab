import os

import cv2
import pytest

torch = pytest.importorskip("torch")

from edgeyolo_core.training import cpu_threads
from edgeyolo_core.training.cpu_threads import ThreadBalancer, use_threads


def test_use_threads_sets_and_restores_both_libraries():
    original_counts = torch.get_num_threads(), cv2.getNumThreads()
    with use_threads(3), use_threads(0):
        assert (torch.get_num_threads(), cv2.getNumThreads()) == (3, 3)
    assert (torch.get_num_threads(), cv2.getNumThreads()) == original_counts


@pytest.mark.parametrize(
    ("may_adjust", "expected_counts", "message"),
    [(True, [4, 2, 1, 4], "Training uses 2 thread(s)"), (False, [4, 4, 4, 4], "--resume threads=2")],
)
def test_thread_balancer_reacts_to_load_of_other_processes(
    tmp_path, monkeypatch, caplog, may_adjust, expected_counts, message
):
    stat_path = tmp_path / "stat"
    monkeypatch.setattr(cpu_threads, "_PROC_STAT", stat_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})

    def set_clocks(wall_s, own_cpu_s):
        # Five cores are fully busy. The last is outside the affinity mask.
        ticks = wall_s * os.sysconf("SC_CLK_TCK")
        stat_path.write_text("".join(f"cpu{core} {ticks} 0 0 7 7\n" for core in ("", *range(5))))
        monkeypatch.setattr(cpu_threads, "monotonic", lambda: wall_s)
        monkeypatch.setattr(cpu_threads, "process_time", lambda: own_cpu_s)

    set_clocks(0, 0)
    actual_counts = []
    with use_threads(4):
        balancer = ThreadBalancer(may_adjust)
        # This process gets 4, 2, 0.2 and 4 cores.
        for wall_s, own_cpu_s in ((10, 40), (20, 60), (30, 62), (40, 102)):
            set_clocks(wall_s, own_cpu_s)
            balancer.update_thread_count()
            actual_counts.append(torch.get_num_threads())
    assert actual_counts == expected_counts
    (warning,) = caplog.messages
    assert warning.startswith("Other processes occupy 2.0 of 4 cores.")
    assert message in warning
