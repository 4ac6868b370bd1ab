"""The unavoidable work of `detect` and `label`, by the bare libraries on all cores.

It decodes the same pixels and runs OpenVINO on the same input sizes. It does no validation, NMS, tracking, drawing or
frame selection, and writes no JSON.
"""

import argparse
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

import cv2
import numpy as np

# OpenVINO's model converter sends telemetry on import.
sys.modules["openvino.tools.ovc"] = None
import openvino  # noqa: E402

INPUT_SIDE = 416
STRIDE = 32


def read_video(path):
    import av
    from av.video.reformatter import VideoReformatter

    reformatter = VideoReformatter()
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            yield reformatter.reformat(frame, format="bgr24").to_ndarray()


def read_bag(path):
    from rosbags.rosbag2 import Reader
    from rosbags.typesys import Stores, get_typestore

    typestore = get_typestore(Stores.ROS2_HUMBLE)
    with Reader(path) as reader:
        for connection, _, content in reader.messages():
            message = typestore.deserialize_cdr(content, connection.msgtype)
            is_jpeg = hasattr(message, "format")
            yield message.data if is_jpeg else message.data.reshape(message.height, -1, 3)


def read_frames(path):
    """Return an iterator of BGR images, or of the bytes of JPEGs."""
    if path.is_file():
        return read_video(path)
    if (path / "metadata.yaml").exists():
        return read_bag(path)
    return (np.fromfile(image_path, np.uint8) for image_path in sorted(path.iterdir()))


def compile_model(model_path, shape):
    core = openvino.Core()
    model = core.read_model(model_path)
    if shape:
        model.reshape(shape)
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    return core.compile_model(model, "CPU", options).create_infer_request()


def resize_to_input(image):
    height, width = (side * INPUT_SIDE // max(image.shape) for side in image.shape[:2])
    resized = cv2.resize(image, (width, height))
    return cv2.copyMakeBorder(resized, 0, -height % STRIDE, 0, -width % STRIDE, cv2.BORDER_CONSTANT)[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path, help="A video or a directory.")
    parser.add_argument("--step", type=int, default=1, help="Decode every frame, but process only one in this many.")
    parser.add_argument("--dynamic", action="store_true", help="Compile the network for any input size.")
    arguments = parser.parse_args()
    get_request = lru_cache(partial(compile_model, arguments.model))
    inference_lock = threading.Lock()
    is_video_output = bool(arguments.out and arguments.out.suffix)
    video = cv2.VideoWriter()

    def process_frame(index, pixels):
        image = cv2.imdecode(pixels, cv2.IMREAD_COLOR) if pixels.ndim == 1 else pixels
        if index % arguments.step:
            return
        batch = resize_to_input(image)
        with inference_lock:
            request = get_request(None if arguments.dynamic else batch.shape)
            assert np.isfinite(request.infer([batch], share_inputs=True)[0]).all()
        if is_video_output:
            if not index:
                video.open(str(arguments.out), cv2.VideoWriter.fourcc(*"mp4v"), 30, image.shape[1::-1])
            video.write(image)
        elif arguments.out:
            arguments.out.mkdir(exist_ok=True)
            cv2.imwrite(str(arguments.out / f"{index}.jpg"), image)

    # A video's frames must be written in order.
    thread_count = 1 if is_video_output else cv2.getNumberOfCPUs()
    futures = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for index, pixels in enumerate(read_frames(arguments.source)):
            futures.append(pool.submit(process_frame, index, pixels))
            if len(futures) > 2 * thread_count:
                futures.popleft().result()
        for future in futures:
            future.result()
    video.release()


if __name__ == "__main__":
    main()
