"""A synthetic camera with one topic per subject: camera.py IMAGE raw|jpeg TOPIC...

Each line on stdin is TOPIC RATE_HZ SECONDS. The camera publishes for that duration, and prints the frame count.
"""

import sys
import time
from contextlib import ExitStack

import cv2
import rclpy
from std_msgs.msg import Header

from edgeyolo_ros.nodes.common.allocator import configure_allocator
from edgeyolo_ros.nodes.common.image_messages import to_image_message, to_jpeg_message
from edgeyolo_ros.nodes.common.runner import create_node

# Typical of USB cameras.
JPEG_QUALITY = 80
FRAME_ID = "camera_optical_frame"


def publish_frames(publisher, message, rate_hz: float, duration_s: float) -> int:
    """Publish `message`, stamped with the monotonic clock, and return the number of frames."""
    start_time = next_frame_time = time.monotonic()
    frame_count = 0
    while next_frame_time - start_time < duration_s:
        time.sleep(max(0.0, next_frame_time - time.monotonic()))
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(time.monotonic_ns(), 10**9)
        publisher.publish(message)
        frame_count += 1
        next_frame_time = max(next_frame_time + 1 / rate_hz, time.monotonic())
    time.sleep(max(0.0, next_frame_time - time.monotonic()))
    return frame_count


def main() -> None:
    configure_allocator()
    image_path, transport, *topics = sys.argv[1:]
    image = cv2.imread(image_path)
    header = Header(frame_id=FRAME_ID)
    message = to_image_message(image, header) if transport == "raw" else to_jpeg_message(image, header, JPEG_QUALITY)
    with ExitStack() as cleanup:
        node = create_node(rclpy, "bench_camera", [], cleanup, publishes_images=True)
        suffix = "" if transport == "raw" else "/compressed"
        publishers = {topic: node.create_publisher(type(message), topic + suffix, 2) for topic in topics}
        for line in sys.stdin:
            topic, rate_hz, duration_s = line.split()
            print(publish_frames(publishers[topic], message, float(rate_hz), float(duration_s)), flush=True)


if __name__ == "__main__":
    main()
