from edgeyolo_ros.nodes.common.outage_monitor import OutageMonitor


def test_outage_monitor_records_duration_and_cause_of_gap_above_threshold():
    monitor = OutageMonitor(stale_after_s=2)
    monitor.record_publisher_loss()
    for now_s in (100, 101, 103):
        monitor.record_frame(now_s)
    assert monitor.outage_count == 0
    assert monitor.describe_last_outage(104) == ""

    monitor.record_publisher_loss()
    assert monitor.get_time_since_frame_s(110) == 7
    monitor.record_frame(130)
    assert monitor.describe_last_outage(135) == "No frame for 27 s, until 5 s ago; the publisher disappeared."

    monitor.record_frame(134)
    assert monitor.outage_count == 2
    assert monitor.describe_last_outage(135) == "No frame for 4 s, until 1 s ago; the publisher stayed."


def test_outage_monitor_ignores_gap_across_reset_stream():
    monitor = OutageMonitor(stale_after_s=2)
    monitor.record_frame(0)
    monitor.reset_stream()
    monitor.record_frame(60)
    assert monitor.outage_count == 0
