import json
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

pytest.importorskip("rosbags")

from edgeyolo_core.streams.rosbag.message_types import DETECTION_ARRAY_TYPE, create_typestore
from edgeyolo_core.streams.rosbag.reader import IS_LEGACY_ROSBAGS
from edgeyolo_core.streams.sources import open_source
from edgeyolo_ros.cli import main
from fixtures import bags
from fixtures.spot_model import RED, create_spot_image
from fixtures.video_packets import encode_images

FRAMES = [create_spot_image((640, 64), [(10 + index, 3, RED)]) for index in range(12)]


def remove_type_hashes(metadata):
    for topic in metadata["topics_with_message_count"]:
        del topic["topic_metadata"]["type_description_hash"]


@pytest.fixture
def run_detect(spot_model, tmp_path, monkeypatch, capsys):
    """A function that runs `detect`, and returns its exit status, JSON lines and standard error."""
    monkeypatch.chdir(tmp_path)

    def run_and_capture(*arguments):
        status = main(["detect", str(spot_model), *map(str, arguments), "--json", "-", "--backend", "onnxruntime"])
        stdout, stderr = capsys.readouterr()
        return status, [json.loads(line) for line in stdout.splitlines()], stderr

    return run_and_capture


def test_out_bag_of_video_topic_has_detections_with_stamp_of_their_frame(run_detect):
    packets = encode_images(FRAMES, "h264", "bframes=3:qp=10")
    bag = bags.write_bag(Path("in"), ({"/video": bags.create_video_message(packet, "h264")} for packet in packets))
    assert run_detect(bag, "--out-bag", "out")[0] == 0
    arrays = bags.read_decoded_messages(Path("out"), "/detections")
    assert [array.header.stamp.nanosec // bags.PERIOD_NS for array in arrays] == list(range(12))
    assert [array.detections[0].bbox.center.position.x for array in arrays] == pytest.approx(range(80, 176, 8))


def test_ros1_bag_is_detected_but_not_copied(run_detect):
    bag = bags.write_ros1_copy(bags.write_camera_bag(Path("in"), FRAMES), Path("run.bag"))
    status, lines, _ = run_detect(bag)
    assert (status, [line["detections"][0]["xyxy"][0] for line in lines]) == (0, list(range(30, 126, 8)))
    status, _, stderr = run_detect(bag, "--out-bag", "out")
    assert status != 0
    assert "rosbags-convert --src run.bag" in stderr


@pytest.mark.parametrize("storage", bags.STORAGES)
def test_out_bag_contains_original_messages_and_detections_for_every_frame(run_detect, storage):
    bag = bags.write_camera_bag(Path("in"), FRAMES, storage)
    status, lines, _ = run_detect(bag, "--track", "--out-bag", "out", "--out", "annotated.avi")
    assert status == 0
    assert [(line["frame"], line["stamp_ns"]) for line in lines] == [
        (index, bags.START_NS + index * bags.PERIOD_NS) for index in range(12)
    ]
    expected = [[("red", 30 + 8 * index, 1)] for index in range(12)]
    assert [
        [(detection["class"], detection["xyxy"][0], detection["track"]) for detection in line["detections"]]
        for line in lines
    ] == expected

    copy = bags.read_bag(Path("out"))
    assert [item for item in copy if not item[0].startswith("/detections")] == bags.read_bag(bag)
    assert [item[1] for item in copy] == sorted(item[1] for item in bags.read_bag(bag) + bags.read_bag(bag)[::2] * 2)
    assert {path.suffix for path in Path("out").iterdir()} == {path.suffix for path in bag.iterdir()}
    arrays = bags.read_decoded_messages(Path("out"), "/detections")
    assert [array.detections[0].bbox.center.position.x for array in arrays] == pytest.approx(range(80, 176, 8))
    header = arrays[1].detections[0].header
    assert (header.stamp.sec, header.stamp.nanosec, header.frame_id) == (1_700_000_000, 40_000_123, "cam_optical")
    size = bags.read_decoded_messages(Path("out"), "/detections/image_size")[1]
    assert (size.width, size.height, size.roi.do_rectify) == (640, 64, False)
    assert (size.header.stamp.nanosec, size.header.frame_id) == (40_000_123, "cam_optical")
    assert sorted(path.name for path in Path().iterdir()) == ["annotated.avi", "in", "out"]


def test_out_bag_uses_foxy_layout_and_keeps_undefined_types_for_foxy_source(run_detect):
    bag = bags.write_camera_bag(Path("in"), FRAMES[:2])
    with closing(sqlite3.connect(bag / "in.db3")) as database:
        database.executescript("DROP TABLE schema; DROP TABLE message_definitions")

    bags.edit_metadata(bag, lambda metadata: metadata.update(version=4))
    bags.edit_metadata(bag, remove_type_hashes)
    assert run_detect(bag, "--track", "--out-bag", "out")[0] == 0
    (detection,) = bags.read_decoded_messages(Path("out"), "/detections")[0].detections
    assert (detection.results[0].id, detection.bbox.center.x, detection.tracking_id) == ("red", pytest.approx(80), "1")
    assert [item for item in bags.read_bag(Path("out")) if not item[0].startswith("/detections")] == bags.read_bag(bag)
    assert bags.read_decoded_messages(Path("out"), "/camera/image")[0].encoding == "rgb8"


@pytest.mark.parametrize("storage", bags.STORAGES)
@pytest.mark.parametrize(
    ("name", "definition"), [("nav2_msgs/action/Spin_FeedbackMessage", ""), ("rover_msgs/msg/Gear", "Missing part")]
)
def test_out_bag_copies_messages_of_unparsable_type(run_detect, storage, name, definition):
    with bags.create_writer(Path("in"), storage) as writer:
        if IS_LEGACY_ROSBAGS:
            writer.added_types.append(name)
        writer.write(writer.add_connection("/odd", name, msgdef=definition, rihs01="none"), 1, b"\0\1\0\0")
        image = bags.create_image_message(FRAMES[0], 0)
        content = bytes(bags.TYPESTORE.serialize_cdr(image, image.__msgtype__))
        writer.write(writer.add_connection("/image", image.__msgtype__, typestore=bags.TYPESTORE), 2, content)
    if storage == "mcap" or IS_LEGACY_ROSBAGS:
        bags.edit_metadata(Path("in"), remove_type_hashes)
    expected = bags.read_bag(Path("in"))
    if storage == "mcap":
        # Jazzy's recorder stores an empty schema with the encoding "unknown".
        file = Path("in/in.mcap")
        empty = b"\0\0\0\0"
        file.write_bytes(file.read_bytes().replace(b"ros2msg" + empty, b"unknown" + empty))
    assert run_detect("in", "--out-bag", "out")[0] == 0
    assert [item for item in bags.read_bag(Path("out")) if not item[0].startswith("/detections")] == expected


@pytest.mark.parametrize(("distro", "hash_prefix"), [("humble", "214274120007f4a6"), ("foxy", "95ee3e1d7bb5d964")])
def test_create_typestore_matches_released_type_hashes(distro, hash_prefix):
    assert create_typestore(distro).hash_rihs01(DETECTION_ARRAY_TYPE).startswith(f"RIHS01_{hash_prefix}")


@pytest.mark.parametrize("name", ["in/", "in/metadata.yaml", "in/in.db3"])
def test_detect_reads_jpeg_bag_by_directory_metadata_or_storage_path(run_detect, name):
    bags.write_camera_bag(Path("in"), [create_spot_image((1280, 128), [(10, 3, RED)], cell_size=16)], as_jpeg=True)
    (line,) = run_detect(name)[1]
    assert (line["source"], [detection["class"] for detection in line["detections"]]) == ("in", ["red"])


def test_detect_requires_topic_for_bag_with_several_image_topics(run_detect):
    images = {
        f"/{side}/image": bags.create_image_message(FRAMES[index], 0) for index, side in enumerate(("left", "right"))
    }
    bag = bags.write_bag(Path("in"), [images])
    assert "several image topics: /left/image, /right/image. Choose one with --topic" in run_detect(bag)[2]
    assert "Did you mean '/right/image'" in run_detect(bag, "--topic", "/rigth/image")[2]
    assert run_detect(bag, "--topic", "right/image")[1][0]["detections"][0]["xyxy"][0] == 38


def test_detect_lists_topics_of_bag_without_images(run_detect):
    status, _, message = run_detect(bags.write_bag(Path("in"), [{"/gear": bags.create_message("rover_msgs/Gear", 1)}]))
    assert status == 1
    assert "no Image or CompressedImage messages. It has: /gear (rover_msgs" in message


@pytest.mark.parametrize("storage", bags.STORAGES)
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.97])
def test_detect_reports_truncated_bag_and_writes_no_out_bag(run_detect, storage, kept_fraction):
    (file,) = (path for path in bags.write_camera_bag(Path("in"), FRAMES, storage).iterdir() if path.suffix != ".yaml")
    file.write_bytes(file.read_bytes()[: int(kept_fraction * file.stat().st_size)])
    status, _, message = run_detect("in", "--out-bag", "out")
    assert status == 1
    assert "truncated" in message
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_sqlite_bag_truncated_within_its_last_page_is_rejected(run_detect):
    file = bags.write_camera_bag(Path("in"), FRAMES[:2]) / "in.db3"
    file.write_bytes(file.read_bytes()[:-100])
    status, lines, message = run_detect("in")
    assert status == 1
    assert lines == []
    assert "ends within a page" in message


def test_mcap_of_another_profile_is_not_reported_as_truncated(run_detect):
    bag = bags.write_camera_bag(Path("in"), FRAMES[:1])
    bags.edit_metadata(bag, lambda metadata: metadata.update(storage_identifier="mcap", relative_file_paths=["a.mcap"]))
    # The magic bytes, and a header record with an empty profile and library.
    (bag / "a.mcap").write_bytes(b"\x89MCAP0\r\n\x01" + (8).to_bytes(8, "little") + bytes(8))
    status, _, message = run_detect(bag)
    assert status == 1
    assert "that ROS 2 recorded" in message
    assert "truncated" not in message


def test_compressed_messages_without_metadata_are_not_reported_as_corrupt(run_detect):
    image = bags.create_image_message(FRAMES[0], 0)
    with bags.create_writer(Path("in"), "sqlite3") as writer:
        writer.write(
            writer.add_connection("/image", image.__msgtype__, typestore=bags.TYPESTORE), 1, b"\x28\xb5\x2f\xfd"
        )
    status, _, message = run_detect("in")
    assert status == 1
    assert "are compressed" in message
    assert "corrupt" not in message


def test_detect_processes_available_frames_and_fails_when_messages_are_missing(run_detect):
    bag = bags.write_camera_bag(Path("in"), FRAMES[:3])
    bags.edit_metadata(bag, lambda metadata: metadata["topics_with_message_count"][0].update(message_count=5))
    status, lines, message = run_detect(bag)
    assert status == 1
    assert len(lines) == 3
    assert "has 3 of its 5 messages" in message


@pytest.mark.parametrize("storage", bags.STORAGES)
def test_detect_reads_topic_whose_metadata_qos_differs_from_storage(run_detect, storage):
    infinite_duration = {"sec": 2147483647, "nsec": 4294967295}
    qos = dict.fromkeys(("history", "depth", "reliability", "durability", "liveliness"), 1)
    qos.update(dict.fromkeys(("deadline", "lifespan", "liveliness_lease_duration"), infinite_duration))
    listed_qos = json.dumps([{**qos, "avoid_ros_namespace_conventions": False}])

    def set_listed_qos(metadata):
        metadata["topics_with_message_count"][0]["topic_metadata"]["offered_qos_profiles"] = listed_qos

    bags.edit_metadata(bags.write_camera_bag(Path("in"), FRAMES[:2], storage), set_listed_qos)
    status, lines, _ = run_detect("in", "--out-bag", "out")
    assert (status, len(lines), len(bags.read_bag(Path("out")))) == (0, 2, 8)
    assert "4294967295" in Path("out/metadata.yaml").read_text()


def test_detect_suggests_reindex_for_bag_without_metadata(run_detect):
    (bags.write_camera_bag(Path("in"), FRAMES[:1]) / "metadata.yaml").unlink()
    assert "ros2 bag reindex in" in run_detect("in")[2]
    _, lines, message = run_detect("in/in.db3")
    if IS_LEGACY_ROSBAGS:
        assert "Use Python 3.10 or later" in message
    else:
        assert len(lines) == 1


def test_version_9_bag_requires_current_rosbags(run_detect):
    bags.edit_metadata(bags.write_camera_bag(Path("in"), FRAMES[:1]), lambda metadata: metadata.update(version=9))
    _, lines, message = run_detect("in")
    if IS_LEGACY_ROSBAGS:
        assert "version 9, from Jazzy" in message
    else:
        assert len(lines) == 1


def test_detect_skips_only_corrupt_message(run_detect, caplog):
    first, last = (bags.create_image_message(FRAMES[0], index) for index in (0, 2))
    status, lines, _ = run_detect(
        bags.write_bag(Path("in"), [{"/image": item} for item in (first, b"\0\1\0\0torn", last)])
    )
    assert status == 1
    assert [line["frame"] for line in lines] == [0, 2]
    assert "Message 1 on /image" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out-bag", "in"], "in exists already, and is never overwritten"),
        (["--out-bag", "in/out"], "inside the bag that is being read"),
        (["--out-bag", "out", "--out", "out/annotated.avi"], "must contain only the bag"),
        (["--out-bag", "out", "--out-topic", "gear"], "already has /gear"),
        (["--out-bag", "out", "--out-topic", "a b"], "not a valid topic name"),
        (["--out-bag", "run#2"], "contains ?, # or %"),
    ],
)
def test_detect_rejects_invalid_out_bag_and_leaves_source_unchanged(run_detect, arguments, message):
    before = bags.read_bag(bags.write_camera_bag(Path("in"), FRAMES[:1]))
    status, lines, stderr = run_detect("in", *arguments)
    assert status == 1
    assert lines == []
    assert message in stderr
    assert bags.read_bag(Path("in")) == before


@pytest.mark.parametrize(
    "verb", [["detect", "--out-bag"], ["label", "--frames", "5", "--out"]], ids=lambda verb: verb[0]
)
def test_peak_memory_stays_below_bag_size(spot_model, tmp_path, verb):
    # 37 MB of images.
    bag = bags.write_camera_bag(tmp_path / "in", FRAMES * 25, bags.STORAGES[-1])
    command = [verb[0], str(spot_model), str(bag), "--backend", "onnxruntime", *verb[1:]]
    # The first run's imports are not counted.
    assert main([*command, str(tmp_path / "first")]) == 0
    tracemalloc.start()
    try:
        assert main([*command, str(tmp_path / "second")]) == 0
        assert tracemalloc.get_traced_memory()[1] < 12e6
    finally:
        tracemalloc.stop()


def test_bag_frame_rate_is_correct_when_camera_starts_late(tmp_path):
    gear_ticks = [{"/gear": bags.create_message("rover_msgs/Gear", 1)}] * 50
    images = [{"/camera/image": bags.create_image_message(frame, index)} for index, frame in enumerate(FRAMES)]
    assert open_source(str(bags.write_bag(tmp_path / "late", [*gear_ticks, *images]))).rate_hz == pytest.approx(25)
