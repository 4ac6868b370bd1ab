"""Publishes a node's status on /diagnostics."""

from __future__ import annotations

from typing import Mapping

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

OK = DiagnosticStatus.OK
WARN = DiagnosticStatus.WARN
ERROR = DiagnosticStatus.ERROR
DIAGNOSTICS_PERIOD_S = 1.0
LOG_THROTTLE_PERIOD_S = 10.0


def get_fully_qualified_name(node: Node) -> str:
    """Return the name of `node` with its namespace, such as `/robot/detector`."""
    return f"{node.get_namespace().rstrip('/')}/{node.get_name()}"


class DiagnosticsPublisher:
    """Builds DiagnosticStatus messages named after `node`, and publishes them on /diagnostics."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)

    def create_status(
        self, level: bytes, state: str, values: Mapping[str, object], component: str = "", hardware_id: str = ""
    ) -> DiagnosticStatus:
        """Build one DiagnosticStatus.

        Args:
            level: `OK`, `WARN` or `ERROR`.
            state: The status message, such as "stale input".
            values: The key-value pairs. Each value is converted with `str`.
            component: If not empty, appended to the node name, as in `/detector: front`.
            hardware_id: A description of the device.
        """
        node_name = get_fully_qualified_name(self._node)
        return DiagnosticStatus(
            level=level,
            name=f"{node_name}: {component}" if component else node_name,
            message=state,
            hardware_id=hardware_id,
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )

    def publish(self, statuses: list[DiagnosticStatus]) -> None:
        """Publish `statuses` as one DiagnosticArray, stamped with the node's clock."""
        message = DiagnosticArray(status=statuses)
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)
