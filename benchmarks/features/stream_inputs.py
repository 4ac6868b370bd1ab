"""Generates videos, bags and image directories from the data sets. An existing path is reused."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Iterator

import av
import cv2
import numpy as np
from rosbags import rosbag2
from rosbags.typesys import Stores, get_typestore

from comparison import Inputs

_FRAME_RATE_HZ = 30
_FRAMES_PER_SCENE = 30


def list_aerial_images(inputs: Inputs) -> list[Path]:
    return sorted((inputs.data_directory / "visdrone/VisDrone2019-DET-val/images").glob("*.jpg"))


def generate_frames(inputs: Inputs, size_wh: tuple[int, int], frame_count: int) -> Iterator[np.ndarray]:
    """Yield the frames of a camera that pans across one aerial image after another."""
    width, height = size_wh
    step_px = width // 200
    for index in range(frame_count):
        scene_index, offset = divmod(index, _FRAMES_PER_SCENE)
        if not offset:
            scene = cv2.imread(str(list_aerial_images(inputs)[scene_index]))
            scene = cv2.resize(scene, (width + step_px * _FRAMES_PER_SCENE, height))
        yield np.ascontiguousarray(scene[:, offset * step_px : offset * step_px + width])


def create_video(inputs: Inputs, size_wh: tuple[int, int], frame_count: int) -> Path:
    path = inputs.work_directory / f"video_{size_wh[1]}_{frame_count}.mp4"
    if not path.exists():
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", _FRAME_RATE_HZ, {"preset": "superfast", "g": "30"})
            stream.width, stream.height = size_wh
            for image in generate_frames(inputs, size_wh, frame_count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
            container.mux(stream.encode())
    return path


def create_bag(inputs: Inputs, size_wh: tuple[int, int], frame_count: int, is_jpeg: bool) -> Path:
    """Return an MCAP bag of JPEG or bgr8 images."""
    path = inputs.work_directory / f"bag_{size_wh[1]}_{frame_count}_{'jpeg' if is_jpeg else 'raw'}"
    if path.exists():
        return path
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    types = typestore.types
    message_type = "sensor_msgs/msg/CompressedImage" if is_jpeg else "sensor_msgs/msg/Image"
    width, height = size_wh
    with rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin.MCAP) as writer:
        connection = writer.add_connection("/image", message_type, typestore=typestore)
        for index, image in enumerate(generate_frames(inputs, size_wh, frame_count), 1):
            stamp_ns = index * 10**9 // _FRAME_RATE_HZ
            stamp = types["builtin_interfaces/msg/Time"](*divmod(stamp_ns, 10**9))
            if is_jpeg:
                fields = ("jpeg", cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].ravel())
            else:
                fields = (height, width, "bgr8", 0, 3 * width, image.ravel())
            message = types[message_type](types["std_msgs/msg/Header"](stamp, "camera"), *fields)
            writer.write(connection, stamp_ns, typestore.serialize_cdr(message, message_type))
    return path


def create_small_image_directory(inputs: Inputs) -> Path:
    """Return a directory of 100 COCO images, of many aspect ratios and at most 640 pixels."""
    directory = inputs.work_directory / "small_images"
    if not directory.exists():
        directory.mkdir()
        for path in sorted((inputs.data_directory / "coco/val").glob("*.jpg"))[:100]:
            shutil.copy(path, directory)
    return directory


def create_large_image_directory(inputs: Inputs) -> Path:
    """Return a directory of 16 JPEGs, of four sizes from 2 to 12 megapixels."""
    directory = inputs.work_directory / "large_images"
    if not directory.exists():
        directory.mkdir()
        sizes_wh = [(4000, 3000), (1920, 1080), (3000, 4000), (3000, 2000)] * 4
        for path, size_wh in zip(list_aerial_images(inputs), sizes_wh):
            cv2.imwrite(str(directory / path.name), cv2.resize(cv2.imread(str(path)), size_wh))
    return directory
