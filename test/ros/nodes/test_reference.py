"""Compares docs/nodes.md with the running detector node."""

import pytest

pytest.importorskip("rclpy")

from rcl_interfaces.srv import DescribeParameters

from fixtures.manual import extract_names, read_table
from fixtures.waiting import wait_until


def test_detector_topics_diagnostic_keys_and_dynamic_parameters_match_manual(harness):
    harness.start_detector()
    documented_topics = extract_names(read_table("nodes.md", "Name", "`detector`")) - {"enable"}

    def list_topics():
        node = harness.node
        queries = (node.get_publisher_names_and_types_by_node, node.get_subscriber_names_and_types_by_node)
        topics = {name for query in queries for name, _ in query("detector", harness.namespace)}
        relative_topics = {name.replace(f"{harness.namespace}/", "") for name in topics}
        return relative_topics - {"/rosout", "/parameter_events", "detector/transition_event"}

    wait_until(lambda: harness.node.count_subscribers("image"))
    assert wait_until(lambda: len(list_topics()) >= len(documented_topics) and list_topics()) == documented_topics

    diagnostic_keys = set(harness.wait_for_status()) - {"state", "level", "advice"}
    assert extract_names(read_table("nodes.md", "Values")) == diagnostic_keys

    rows = read_table("nodes.md", "Parameter", "`detector`")
    names = sorted(extract_names(rows))
    descriptors = harness.call_service(DescribeParameters, "detector/describe_parameters", names=names).descriptors
    dynamic_names = {descriptor.name for descriptor in descriptors if not descriptor.read_only}
    assert dynamic_names == extract_names(row for row in rows if "*Dynamic*" in row[2])
