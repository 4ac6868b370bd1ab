"""CPU time per frame of a detector with `source`, and of the camera node plus a detector, with a simulated network.

Both subjects run at the same time on the same source, so they share the machine's conditions. The scene is a panning
image. It needs GStreamer, and gst-rtsp-server for the system's Python.
"""

from __future__ import annotations

import argparse
import itertools
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Iterator, NamedTuple

import av
import cv2
import numpy as np
from vision_msgs.msg import Detection2DArray

from edgeyolo_core.imaging.image_files import SAMPLE_IMAGE_PATH
from source_nodes import NETWORK_MS, SourceHarness
from trials import ChildProcess

_KEY_INTERVAL = 20
_CLIP_DURATION_S = 60
_PAN_PX = 4
_JPEG_QUALITY = 80
# That of a 4K camera at 12 Mbit/s and 30 Hz.
_BITS_PER_PIXEL = 0.048


class Camera(NamedTuple):
    size_wh: tuple[int, int]
    rate_hz: int


# At these rates, two cores run both subjects without dropping frames.
CAMERAS = {"4k": Camera((3840, 2160), 8), "720p": Camera((1280, 720), 30)}


def generate_frames(image: np.ndarray, camera: Camera, count: int) -> Iterator[np.ndarray]:
    """Yield `image`, repeated at its own resolution to fill the frame, and panning."""
    width, height = camera.size_wh
    scene = cv2.copyMakeBorder(image, 0, height, 0, width + count * _PAN_PX, cv2.BORDER_REFLECT)
    for index in range(count):
        yield np.ascontiguousarray(scene[:height, index * _PAN_PX :][:, :width])


def serve_h264(image: np.ndarray, camera: Camera, directory: Path, cleanup: ExitStack) -> str:
    """Encode one group of pictures in the High profile, and serve its repetitions over RTSP."""
    path = directory / "clip.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", camera.rate_hz, {"preset": "superfast", "tune": "zerolatency"})
        encoder = stream.codec_context
        encoder.width, encoder.height = camera.size_wh
        encoder.bit_rate = int(_BITS_PER_PIXEL * encoder.width * encoder.height * camera.rate_hz)
        frames = (av.VideoFrame.from_ndarray(bgr, "bgr24") for bgr in generate_frames(image, camera, _KEY_INTERVAL))
        packets = [packet for frame in itertools.chain(frames, [None]) for packet in stream.encode(frame)]
        for index, encoded in zip(range(_CLIP_DURATION_S * camera.rate_hz), itertools.cycle(packets)):
            packet = av.Packet(bytes(encoded))
            packet.stream, packet.time_base, packet.is_keyframe = stream, encoded.time_base, encoded.is_keyframe
            packet.pts = packet.dts = index
            container.mux(packet)
    command = ["/usr/bin/python3", "-I", Path(__file__).with_name("rtsp_file_server.py"), path]
    return ChildProcess(command, directory, cleanup).read_response()


def serve_mjpeg(image: np.ndarray, camera: Camera, _: Path, cleanup: ExitStack) -> str:
    options = [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
    jpegs = [cv2.imencode(".jpg", frame, options)[1].tobytes() for frame in generate_frames(image, camera, 4)]

    class StreamHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(ConnectionError):
                for jpeg in itertools.cycle(jpegs):
                    part_header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                    self.wfile.write(part_header + jpeg + b"\r\n")
                    time.sleep(-time.monotonic() % (1 / camera.rate_hz))

    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), StreamHandler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}/stream"


def describe_raw_pipeline(_image: np.ndarray, camera: Camera, _directory: Path, _cleanup: ExitStack) -> str:
    """Return a pipeline that repeats one NV12 buffer, and so takes no CPU time, like a hardware decoder."""
    width, height = camera.size_wh
    return (
        f"videotestsrc num-buffers=1 ! video/x-raw,format=NV12,width={width},height={height} "
        f"! imagefreeze is-live=true ! video/x-raw,framerate={camera.rate_hz}/1 ! appsink"
    )


SOURCES = {"h264": serve_h264, "mjpeg": serve_mjpeg, "nv12": describe_raw_pipeline}


def measure_source(harness: SourceHarness, source: str, name: str, duration_s: float) -> list[tuple[float, float]]:
    """Return the CPU milliseconds per result and the result rate, of the two nodes and then of the detector alone."""
    with ExitStack() as cleanup:
        subjects = {
            f"{name}/pair": [
                harness.start_camera(f"{name}/pair", cleanup, source=source),
                harness.start_detector(f"{name}/pair", cleanup),
            ],
            f"{name}/own": [harness.start_detector(f"{name}/own", cleanup, source=source)],
        }
        results: dict[str, list[Detection2DArray]] = {namespace: [] for namespace in subjects}
        for namespace, messages in results.items():
            harness.subscribe(Detection2DArray, f"{namespace}/detections", messages.append)

        def read_totals() -> np.ndarray:
            cpu_times_s = [sum(process.read_cpu_time_s() for process in processes) for processes in subjects.values()]
            return np.column_stack([cpu_times_s, [len(messages) for messages in results.values()]])

        harness.spin_until(lambda: min(map(len, results.values())) >= _KEY_INTERVAL // 2)
        start_totals = read_totals()
        harness.spin_for(duration_s)
        return [(1000 * cpu_s / count, count / duration_s) for cpu_s, count in read_totals() - start_totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default=str(SAMPLE_IMAGE_PATH), help="The scene; default: the sample image.")
    parser.add_argument("--cameras", nargs="+", choices=CAMERAS, default=list(CAMERAS))
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--seconds", type=float, default=5.0, help="The duration of each row's measurement.")
    arguments = parser.parse_args()
    image = cv2.imread(arguments.image)
    print(f"CPU time per frame, with a simulated {NETWORK_MS} ms network\n")
    print("| Source | Camera node and detector | Detector with `source` | Ratio |\n|---|---|---|---|")
    with ExitStack() as cleanup:
        harness = SourceHarness(cleanup)
        for camera_name, source_name in itertools.product(arguments.cameras, arguments.sources):
            with ExitStack() as server_cleanup:
                source = SOURCES[source_name](image, CAMERAS[camera_name], harness.directory, server_cleanup)
                pair, own = measure_source(harness, source, f"{source_name}_{camera_name}", arguments.seconds)
            cells = " | ".join(f"{cpu_ms:.1f} ms at {rate_hz:.1f} Hz" for cpu_ms, rate_hz in (pair, own))
            print(f"| {camera_name} {source_name} | {cells} | {own[0] / pair[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
