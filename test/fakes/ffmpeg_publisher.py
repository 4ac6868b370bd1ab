"""Publishes the pickled H.265 packets in the file `sys.argv[2]` on the topic `sys.argv[1]`, in a loop."""

import itertools
import pickle
import sys
import time
from pathlib import Path

import rclpy
from ffmpeg_image_transport_msgs.msg import FFMPEGPacket

rclpy.init()
publisher = rclpy.create_node("encoder").create_publisher(FFMPEGPacket, sys.argv[1], 20)
for index, content, is_key_frame in itertools.cycle(pickle.loads(Path(sys.argv[2]).read_bytes())):
    message = FFMPEGPacket(encoding="hevc;yuv420p;bgr8;rgb8", pts=index, flags=int(is_key_frame), data=content)
    message.header.stamp.sec = index
    publisher.publish(message)
    time.sleep(0.03)
