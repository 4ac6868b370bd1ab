"""Registry of the nodes by name. Importing this module imports neither a node nor ROS."""

from __future__ import annotations

from types import ModuleType

NODES = {
    "detector": "Run the detector node: subscribes to images or captures a source, and publishes Detection2DArray.",
    "locator": "Run the locator node: 3D positions of detections, from a depth image or a ground plane.",
    "camera": "Run the camera node: publishes an image file, directory, video, bag, webcam or stream.",
}


def import_node_module(name: str) -> ModuleType:
    """Import and return the `node.py` of the node `name`, a key of `NODES`."""
    if name == "detector":
        from edgeyolo_ros.nodes.detector import node as detector_node

        return detector_node
    if name == "locator":
        from edgeyolo_ros.nodes.locator import node as locator_node

        return locator_node
    from edgeyolo_ros.nodes.camera import node as camera_node

    return camera_node
