"""All access to private rclpy attributes, and all differences in rclpy between ROS distros from Foxy on.

Check this module first when porting to a new distro.
"""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any, Callable, Mapping, Sequence

import rclpy
import rclpy.signals
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.impl.implementation_singleton import rclpy_implementation as _rclpy
from rclpy.node import Node
from rclpy.parameter import Parameter

HAS_WAIT_SET = hasattr(_rclpy, "WaitSet")
"""Whether `dispatch_messages` is available. Foxy lacks the `WaitSet` class that the executor uses from Galactic on."""

_INFINITE_TIMEOUT = -1


def init_without_signal_handlers(argv: list[str]) -> None:
    """Call `rclpy.init` with the ROS arguments `argv`, leaving SIGINT and SIGTERM to the caller.

    From Humble on, rclpy's own handlers would shut the context down while other threads still publish.
    """
    if hasattr(rclpy.signals, "SignalHandlerOptions"):
        rclpy.init(args=argv, signal_handler_options=rclpy.signals.SignalHandlerOptions.NO)
    else:
        rclpy.init(args=argv)


def get_parameter_overrides(node: Node) -> Mapping[str, Parameter]:
    """Return the parameters passed to `node` at startup, including undeclared ones, which no public API lists."""
    return node._parameter_overrides


def replace_parameter_override(node: Node, name: str, value: Any) -> None:
    """Replace the value with which the parameter `name` was passed to `node`. Call this before declaring it."""
    node._parameter_overrides[name] = Parameter(name, value=value)


def enable_dynamic_typing(descriptor: ParameterDescriptor) -> None:
    """Disable rclpy's type check for the parameter of `descriptor`. Foxy has neither the check nor the field."""
    if hasattr(descriptor, "dynamic_typing"):
        descriptor.dynamic_typing = True


def resolve_topic_name(node: Node, name: str, message_type: type) -> str:
    """Return the absolute name of the topic `name` after the remapping of `node`.

    On Foxy, this needs a temporary subscription of `message_type`.
    """
    if hasattr(node, "resolve_topic_name"):
        return node.resolve_topic_name(name)
    # Foxy exposes a remapped name only on a publisher or subscription.
    subscription = node.create_subscription(message_type, name, lambda _: None, 1)
    resolved_name = subscription.topic_name
    node.destroy_subscription(subscription)
    return resolved_name


def unpack_message_info(message_info: Mapping[str, Any] | None) -> tuple[int | None, int | None]:
    """Return a message's DDS source timestamp in nanoseconds and its publication sequence number.

    Both are None if the callback received no `message_info`, as on Foxy. The sequence number is None before Iron.
    """
    if not message_info:
        return None, None
    return message_info.get("source_timestamp"), message_info.get("publication_sequence_number")


def import_lifecycle_module() -> Any:
    """Return the module `rclpy.lifecycle`, or None before Humble."""
    try:
        from rclpy import lifecycle
    except ImportError:
        return None
    return lifecycle


def reject_unavailable_transitions(node: Node) -> None:
    """Make the `change_state` service of the lifecycle `node` return failure for a transition that is unavailable.

    rclpy raises in the executor instead, for example when a client configures a node that is already active.
    """
    service = node._service_change_state
    change_state = service.callback

    def change_state_if_available(request: Any, response: Any) -> Any:
        available_ids = [transition[0] for transition in node._state_machine.available_transitions]
        if request.transition.label or request.transition.id in available_ids:
            return change_state(request, response)
        response.success = False
        return response

    service.callback = change_state_if_available


def dispatch_messages(
    node: Node, subscriptions: Sequence[Any], guard_condition: Any, should_continue: Callable[[], bool]
) -> None:
    """Run the callbacks of `subscriptions` on the calling thread, without an executor. Requires `HAS_WAIT_SET`.

    Each callback receives the message and its message info. Returns early if a subscription is already destroyed.

    Args:
        node: The node that owns `subscriptions` and `guard_condition`.
        subscriptions: The subscriptions to wait on. rclpy defers their destruction until this function returns.
        guard_condition: Interrupts the wait when triggered.
        should_continue: Evaluated before each wait. This function returns when it is false.
    """
    with suppress(_rclpy.InvalidHandle), ExitStack() as handles_in_use:
        for entity in (node.context, guard_condition, *subscriptions):
            handles_in_use.enter_context(entity.handle)
        # The counts are of subscriptions, guard conditions, timers, clients, services and events.
        wait_set = _rclpy.WaitSet(len(subscriptions), 1, 0, 0, 0, 0, node.context.handle)
        while should_continue():
            wait_set.clear_entities()
            wait_set.add_guard_condition(guard_condition.handle)
            for subscription in subscriptions:
                wait_set.add_subscription(subscription.handle)
            wait_set.wait(_INFINITE_TIMEOUT)
            ready_pointers = wait_set.get_ready_entities("subscription")
            for subscription in subscriptions:
                if subscription.handle.pointer not in ready_pointers:
                    continue
                message_and_info = subscription.handle.take_message(subscription.msg_type, False)
                if message_and_info:
                    subscription.callback(*message_and_info)
