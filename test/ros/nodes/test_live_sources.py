"""Both nodes on a real RTSP server that starts late, needs a password, and is restarted."""

import json
from pathlib import Path

import psutil
import pytest

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import Log, ParameterEvent
from rcl_interfaces.srv import GetParameters, ListParameters
from sensor_msgs.msg import Image

from edgeyolo_ros.cli import main
from fixtures.stream_servers import RtspServer, has_rtsp_server, reserve_port
from fixtures.waiting import wait_until

SECRET = "s3cr3tw0rd"


def dump_parameters(harness, node_name):
    names = harness.call_service(ListParameters, f"{node_name}/list_parameters").result.names
    return harness.call_service(GetParameters, f"{node_name}/get_parameters", names=names).values


@pytest.mark.skipif(not has_rtsp_server(), reason="needs gst-rtsp-server")
def test_nodes_retry_and_reconnect_stream_and_never_reveal_password(harness, tmp_path):
    server = RtspServer(size_wh=(128, 96), rate_hz=20, key_interval=2, credentials=("admin", f"{SECRET}!"))
    url = server.url.replace("//", f"//admin:{SECRET}!@")
    params_file = tmp_path / "camera.yaml"
    params_file.write_text(json.dumps({"/**": {"ros__parameters": {"source": url}}}))
    topics = {"/rosout": Log, "/parameter_events": ParameterEvent, "/diagnostics": DiagnosticArray}
    messages = {topic: harness.collect_messages(message_type, topic, 1000) for topic, message_type in topics.items()}
    images = [harness.collect_messages(Image, topic) for topic in ("image", "raw")]
    environment = {"ROS_LOG_DIR": str(tmp_path / "ros_logs")}
    processes = [
        harness.start_node("camera", "-r", "image:=raw", "--params-file", params_file, env=environment),
        harness.start_detector(source=url, env=environment),
    ]

    def wait_for_statuses(**expected):
        for name in ("camera", "detector"):
            wait_until(lambda name=name: any(expected.items() <= item.items() for item in harness.get_statuses(name)))

    wait_for_statuses(state="no stream", source=server.url.replace("//", "//admin:***@"))
    with server:
        wait_until(lambda: harness.results and all(images))
    harness.results.clear()
    with server:
        wait_for_statuses(state="ok", reconnects="1")
        assert harness.results

    (child,) = psutil.Process(processes[1].pid).children()
    outputs = {
        **{topic: repr(received) for topic, received in messages.items()},
        **{name: repr(dump_parameters(harness, name)) for name in ("camera", "detector")},
        "child": repr([child.cmdline(), child.environ()]),
    }
    for process in processes:
        process.terminate()
    assert [process.wait(30) for process in processes] == [0, 0]
    outputs["console"] = "".join(process.read_output() for process in processes)
    outputs["log files"] = "".join(map(Path.read_text, tmp_path.glob("ros_logs/**/*.log")))
    assert [name for name, text in outputs.items() if SECRET in text] == []
    assert all("admin:***@" in outputs[name] for name in ("/rosout", "/diagnostics", "camera", "detector", "console"))


@pytest.mark.parametrize(
    "arguments",
    [
        ("--log-level", "debug", "-p", "source:=rtspsrc location={} ! a: b # c", "-p", "rate_hz=3"),
        ("source:={}",),
    ],
)
def test_argument_error_does_not_reveal_password(harness, arguments):
    url = f"rtsp://admin:{SECRET}@127.0.0.1:{reserve_port()}/stream"
    process = harness.start_node("camera", *(argument.format(url) for argument in arguments))
    assert process.wait(60) == 1
    assert "ROS cannot start" in process.read_output()
    assert SECRET not in process.read_output()


def test_demo_names_unreachable_stream_without_its_password(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    address = f"127.0.0.1:{reserve_port()}/stream"
    assert main(["demo", "--source", f"rtsp://admin:{SECRET}@{address}"]) == 1
    error = capsys.readouterr().err
    assert f"rtsp://admin:***@{address}" in error
    assert SECRET not in error
