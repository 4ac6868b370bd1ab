import os
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from edgeyolo_core import BadFrame
from edgeyolo_core.datasets.image_validation import validate_images
from edgeyolo_core.imaging.image_reader import read_image_file
from edgeyolo_core.streams.sources import open_source
from fixtures.images import (
    INVERSE_ORIENTATIONS,
    PHOTO,
    PHOTO_BGR,
    compute_mean_difference,
    encode_image,
    encode_png_chunk,
    encode_with_orientation,
    insert_app1_segment,
)

GRAY = np.array(PHOTO.convert("L").convert("RGB"))
THUMBNAIL = PHOTO.resize((16, 16))
JPEG = encode_image("JPEG", quality=98)
WITH_THUMBNAIL = insert_app1_segment(JPEG, b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + encode_image("JPEG", THUMBNAIL))
PNG = encode_image("PNG")
LARGE_XMP_CHUNK = encode_png_chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(b" " * 2_000_000))
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99)

SUPPORTED_FILES = {
    "progressive.jpg": (encode_image("JPEG", quality=98, progressive=True), PHOTO_BGR),
    "cmyk.jpg": (encode_image("JPEG", PHOTO.convert("CMYK"), quality=98), PHOTO_BGR),
    "gray.jpg": (encode_image("JPEG", PHOTO.convert("L"), quality=98), GRAY),
    "two views.jpg": (encode_image("MPO", quality=98, save_all=True, append_images=[THUMBNAIL]), PHOTO_BGR),
    "motion photo.jpg": (JPEG + b"\0\0\0\x18ftypmp42" + bytes(range(256)), PHOTO_BGR),
    "thumbnail.jpg": (WITH_THUMBNAIL, PHOTO_BGR),
    "padded.jpg": (JPEG[:2] + b"\xff\xff" + JPEG[2:] + bytes(7), PHOTO_BGR),
    "xmp before exif.jpg": (
        insert_app1_segment(encode_with_orientation("JPEG", 6), b"http://ns.adobe.com/xap/1.0/\0<x/>"),
        PHOTO_BGR,
    ),
    "corrupt exif.jpg": (insert_app1_segment(JPEG, b"Exif\0\0II*\0\xff\xff"), PHOTO_BGR),
    "png.jpg": (PNG, PHOTO_BGR),
    "large xmp.png": (PNG[:33] + LARGE_XMP_CHUNK + PNG[33:], PHOTO_BGR),
    "16 bits.ppm": (cv2.imencode(".ppm", PHOTO_BGR.astype(np.uint16) * 257)[1].tobytes(), PHOTO_BGR),
    "ascii.pgm": (cv2.imencode(".pgm", GRAY[..., 0], [cv2.IMWRITE_PXM_BINARY, 0])[1].tobytes(), GRAY),
    "palette.png": (encode_image("PNG", PHOTO.quantize(), transparency=3), PHOTO_BGR),
    "alpha.png": (encode_image("PNG", PHOTO.convert("RGBA")), PHOTO_BGR),
    "gray alpha.png": (encode_image("PNG", PHOTO.convert("LA")), GRAY),
    "16 bits.png": (cv2.imencode(".png", PHOTO_BGR.astype(np.uint16) * 257)[1].tobytes(), PHOTO_BGR),
    "16 bits.tif": (cv2.imencode(".tif", PHOTO_BGR.astype(np.uint16) * 257)[1].tobytes(), PHOTO_BGR),
    "lzw.TIFF": (encode_image("TIFF", compression="tiff_lzw"), PHOTO_BGR),
    "alpha.webp": (encode_image("WEBP", PHOTO.convert("RGBA"), lossless=True), PHOTO_BGR),
    "façade 人.JPG": (JPEG, PHOTO_BGR),
    os.fsdecode(b"fa\xe7ade.bmp"): (encode_image("BMP"), PHOTO_BGR),
}


def read_and_verify_size(path, content):
    path.write_bytes(content)
    (frame,) = open_source(str(path)).iterate_frames()
    (size,) = validate_images([str(path)])
    image = frame.read_image()
    assert size.oriented_wh == image.shape[1::-1]
    return image


@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_matches_pillow(tmp_path, image_format, orientation):
    path = tmp_path / f"a.{image_format}"
    image = read_and_verify_size(path, encode_with_orientation(image_format, orientation))
    assert compute_mean_difference(image, PHOTO_BGR) < 5
    if image_format != "TIFF":
        assert compute_mean_difference(image, np.array(ImageOps.exif_transpose(Image.open(path)))[..., ::-1]) < 2


@pytest.mark.parametrize("name", SUPPORTED_FILES, ids=ascii)
def test_supported_file_variants_decode_to_same_image(tmp_path, name):
    content, expected = SUPPORTED_FILES[name]
    assert compute_mean_difference(read_and_verify_size(tmp_path / name, content), expected) < 5


REJECTED_FILES = {
    "a.heic": (HEIC, "is HEIC.* Convert it to JPEG"),
    "heic.jpg": (HEIC, "is HEIC"),
    "animated.png": (encode_image("PNG", save_all=True, append_images=[PHOTO.rotate(9)]), "is an animated PNG"),
    "a.gif": (encode_image("GIF"), "is GIF"),
    "a.dng": (encode_image("TIFF", tiffinfo={50706: b"\1\4\0\0"}), "is DNG"),
    "empty.jpg": (b"", "has 0 bytes"),
    "truncated after thumbnail.jpg": (WITH_THUMBNAIL[:-300], "is truncated"),
    "zero-filled.jpg": (JPEG[:-300] + bytes(300), "is truncated"),
    **{
        f"truncated.{image_format}": (encode_image(image_format)[:-300], "is truncated")
        for image_format in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM")
    },
}


@pytest.mark.parametrize("name", REJECTED_FILES)
def test_reader_and_dataset_validation_report_same_cause_for_unreadable_file(tmp_path, name):
    content, cause = REJECTED_FILES[name]
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(BadFrame, match=f"{name} .*{cause}") as raised:
        read_image_file(path)
    assert str(raised.value) in str(next(validate_images([str(path)])))


def test_read_image_file_escapes_non_utf8_name_in_error(tmp_path):
    with pytest.raises(BadFrame, match=r"caf\\xe9.jpg cannot be read: No such file"):
        read_image_file(tmp_path / os.fsdecode(b"caf\xe9.jpg"))


def test_read_image_file_rejects_oversized_file_before_reading(tmp_path):
    with open(tmp_path / "a.jpg", "wb") as file:
        file.truncate(2_000_000_001)
    with pytest.raises(BadFrame, match="the maximum for an image file is 2,000,000,000"):
        read_image_file(tmp_path / "a.jpg")
