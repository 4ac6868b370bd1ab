import pytest

from edgeyolo_core.tuning import transport_cost


@pytest.mark.parametrize(
    ("period_s", "is_asynchronous", "expected_s"), [(0.01, False, 0.022), (0.01, True, 0.01), (0.002, True, 0.006)]
)
def test_transport_adds_to_cpu_period_and_bounds_gpu_period(monkeypatch, period_s, is_asynchronous, expected_s):
    # One copy of the frame takes 1 ms.
    monkeypatch.setattr(transport_cost, "_measure_copy_bytes_per_s", lambda: 6e9)
    assert transport_cost.add_transport_time(period_s, 6_000_000, is_asynchronous) == pytest.approx(expected_s)
