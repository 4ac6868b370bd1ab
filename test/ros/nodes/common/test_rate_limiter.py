import pytest

from edgeyolo_ros.nodes.common.rate_limiter import RateLimiter


@pytest.mark.parametrize(
    ("camera_hz", "limit_hz", "expected_count"), [(30, 0, 3000), (30, 30, 3000), (30, 20, 2000), (5, 9, 500)]
)
def test_rate_limiter_keeps_average_rate_despite_jitter(camera_hz, limit_hz, expected_count):
    limiter = RateLimiter(limit_hz)
    arrival_times_s = [index / camera_hz + (0.003 if index % 2 else -0.003) for index in range(100 * camera_hz)]
    assert sum(map(limiter.try_acquire, arrival_times_s)) == pytest.approx(expected_count, abs=1)
