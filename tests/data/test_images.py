"""Each kind of file must give the features of the plain RGB picture that it shows."""

import shutil
import struct
import sys
import zlib
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
import tiny
from PIL import Image, ImageCms, PngImagePlugin

import mpcache
from mpcache import MpcacheError
from mpcache.data.images.loader import augment
from mpcache.specs import Preprocessing

RGB = np.asarray(tiny.picture(0, size=(50, 30)))
GREY = RGB[:, :, 0]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/a").mkdir(parents=True)
    return tmp_path / "data/a"


@pytest.fixture
def assert_shows(folder, tmp_path):
    def check(wanted, **options):
        tiny.save(Image.fromarray(wanted).convert("RGB"), tmp_path / "plain/a/plain.png")
        mpcache.extract(tmp_path / "plain", "plain.h5", **tiny.OPTIONS)
        assert mpcache.extract(folder.parent, "c.h5", strict=True, **tiny.OPTIONS, **options)["images"]
        for path, tokens in tiny.features(tmp_path / "c.h5").items():
            assert tiny.relative_error(tokens, tiny.stock(tmp_path / "plain.h5", "tokens")[0]) < 1e-4, path

    return check


def test_colour_formats_and_rotation(folder, assert_shows):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = Image.fromarray(np.rot90(RGB))
    lying.save(folder / "rotated.png", exif=exif)
    lying.save(folder / "rotated.WEBP", exif=exif, lossless=True)
    lying.save(folder / "rotated.tif", exif=exif)
    lying.convert("CMYK").save(folder / "rotated-cmyk.tif", exif=exif)
    Image.fromarray(RGB).save(folder / "lzw.tiff", compression="tiff_lzw")
    Image.fromarray(RGB).convert("RGBA").save(folder / "opaque.tif")
    tifffile.imwrite(
        folder / "planar.tif", RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    )
    tifffile.imwrite(folder / "deep.tif", RGB.astype(np.uint16) * 257, photometric="rgb")
    tifffile.imwrite(folder / "float.tif", RGB.astype(np.float32) / 255, photometric="rgb")
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(RGB.astype(np.uint16) * 257))
    assert_shows(RGB)


def test_a_rotated_jpeg(folder, assert_shows):
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.fromarray(RGB).save(folder / "phone.JPG", exif=exif)
    assert_shows(np.rot90(np.asarray(Image.open(folder / "phone.JPG"))))


def test_heic(folder, assert_shows):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = pillow_heif.from_pillow(Image.fromarray(np.rot90(RGB)))
    lying.save(folder / "IMG_1.HEIC", quality=-1, chroma=444, matrix_coefficients=0, exif=exif.tobytes())
    (folder / "no-suffix").write_bytes((folder / "IMG_1.HEIC").read_bytes())
    assert_shows(RGB)


def test_dicom(folder, assert_shows):
    grey = GREY.astype(np.int16)
    grey[0, :2] = 0, 255
    rescale = {"RescaleSlope": 0.5, "RescaleIntercept": -1000}
    tiny.dicom(folder / "ct.dcm", 2 * grey + 1800, WindowCenter=[28, 600], WindowWidth=[256, 50], **rescale)
    tiny.dicom(
        folder / "IM0001", (255 - grey).astype(np.uint8), "MONOCHROME1", WindowCenter=128, WindowWidth=256
    )
    tiny.dicom(folder / "no-window.dcm", (9 * grey + 50).astype(np.uint16))
    tiny.dicom(folder / "colour.dcm", np.dstack([grey] * 3).astype(np.uint8), "RGB")
    frame, shared = pydicom.Dataset(), pydicom.Dataset()
    frame.update({"WindowCenter": 128, "WindowWidth": 256})
    shared.FrameVOILUTSequence = [frame]
    wider = np.where(grey == 255, 900, grey).astype(np.int16)
    tiny.dicom(folder / "enhanced.dcm", wider, SharedFunctionalGroupsSequence=[shared])
    tiny.dicom(folder / "lossless.dcm", signed := grey - 100, WindowCenter=28, WindowWidth=256)
    scan = pydicom.dcmread(folder / "lossless.dcm")
    scan.PixelData = pydicom.encaps.encapsulate([imagecodecs.ljpeg_encode(signed.view(np.uint16))])
    scan["PixelData"].VR, scan.file_meta.TransferSyntaxUID = "OB", pydicom.uid.JPEGLosslessSV1
    scan.save_as(folder / "lossless.dcm")
    assert_shows(grey.astype(np.uint8))


def test_a_given_window_replaces_that_of_a_dicom_file(folder, assert_shows):
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 500, "WindowWidth": 10}
    tiny.dicom(folder / "ct.dcm", GREY.astype(np.uint16) + 924, **tags)
    assert_shows(GREY, window=(-100, 155))


def test_damaged_heic_and_dicom_files_and_missing_extras_are_named(folder, monkeypatch):
    for number in range(2):
        tiny.save(tiny.picture(number), folder / f"whole{number}.png")
    (folder / "a.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    (folder / "b.dcm").write_bytes(b"II*\0".ljust(128, b"\0") + b"DICM")

    def reasons():
        return [skip["reason"] for skip in mpcache.extract(folder.parent, **tiny.OPTIONS)["skipped"]]

    assert [reason.partition(" file that is damaged")[0] for reason in reasons()] == ["a HEIC", "a DICOM"]
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pip install '.[heic]'" in reasons()[0]


def test_broken_exif_and_large_text(folder, assert_shows):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # dpi as text
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(RGB)).save(folder / "odd.png", exif=odd)
    Image.fromarray(RGB).save(folder / "zeroed.png", exif=b"Exif\0\0" + bytes(20))
    (text := PngImagePlugin.PngInfo()).add_text("history", "x" * 3_000_000, zip=True)
    Image.fromarray(RGB).save(folder / "chunks.png", pnginfo=text, icc_profile=bytes(3_000_000))
    assert_shows(RGB)


@pytest.mark.parametrize("is_live", [False, True])
def test_images_that_lose_their_content_get_warnings(is_live, flat_images, shortcuts):
    whole = tiny.save(tiny.picture(0, size=(320, 240)), flat_images / "red/half.jpg").read_bytes()
    for name, kept in {"half": len(whole) // 2, "end": -2, "tail": -50}.items():
        (flat_images / f"red/{name}.jpg").write_bytes(whole[:kept])
    Image.fromarray(np.dstack([np.full_like(RGB, 255), GREY])).save(flat_images / "red/white.png")
    job = partial(mpcache.probe, head="linear") if is_live else mpcache.extract
    result = job(flat_images, **tiny.OPTIONS)
    assert [(skip["path"], skip["reason"][:9]) for skip in result["skipped"]] == [
        ("red/half.jpg", "truncated"),
        ("red/white.png", "blank, si"),
    ]
    assert "grey: red/end.jpg, red/tail.jpg" in " ".join(result["warnings"])


def swapping_profile():
    """A profile in which the first channel means blue, and the third red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    return profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


def test_colour_profiles_count_in_new_models_only(model):
    swapped = Image.fromarray(RGB[:, :, ::-1])
    files = [tiny.save(swapped, Path(name), icc_profile=swapping_profile()) for name in ("a.png", "a.tif")]
    plain, unchanged = tiny.save(Image.fromarray(RGB), Path("b.png")), tiny.save(swapped, Path("c.png"))
    shutil.unpack_archive(tiny.REPOSITORY / "tests/fixtures/v1/models.zip", "old")
    for classifier, like, unlike in [(model, plain, unchanged), ("old/mp", unchanged, plain)]:
        *found, same, other = tiny.probabilities(mpcache.predict(classifier, [*files, like, unlike]))
        assert np.abs(found - same).max() < 0.02 * np.abs(other - same).max()
    server = tiny.documented_server(model)
    assert np.abs(server.pixels(files[0]).astype(int) - server.pixels(plain)).max() <= 1


def test_grey_formats(folder, assert_shows):
    Image.fromarray(GREY).save(folder / "grey.png")
    Image.fromarray(GREY).convert("P").save(folder / "palette.gif")
    Image.fromarray(GREY).convert("P").save(folder / "palette.tif")
    for name in ("deep.png", "deep.tif", "deep.pgm"):
        Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / name)
    tifffile.imwrite(folder / "signed.tif", (GREY.astype(int) * 257 - 32768).astype(np.int16))
    assert_shows(GREY)


def test_what_is_transparent_becomes_white(folder, assert_shows):
    opaque = GREY > 200
    drawing = np.dstack([np.zeros_like(RGB), opaque * np.uint8(255)])
    Image.fromarray(drawing).save(folder / "rgba.png")
    Image.fromarray(drawing).save(folder / "rgba.tif")
    Image.fromarray(drawing).convert("LA").save(folder / "la.png")
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(drawing.astype(np.uint16) * 257))
    assert_shows(np.where(opaque, 0, 255).astype(np.uint8))


def test_a_window_uses_the_low_bits_and_leaves_eight_bit_images_alone(folder, assert_shows):
    twelve_bit = RGB.astype(np.uint16) * 4 + 100
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(twelve_bit))
    tifffile.imwrite(folder / "float.tif", twelve_bit.astype(np.float32), photometric="rgb")
    Image.fromarray(RGB).save(folder / "plain.png")
    assert_shows(RGB, window=(100, 1120))


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_twelve_bit_values_get_their_window_in_spite_of_a_hot_pixel(dtype, folder):
    values = np.linspace(0, 4095, 64 * 64).reshape(64, 64).astype(dtype)
    for number in range(4):
        hot = np.roll(values, number, axis=0)
        hot[0, 0] = 65535
        tifffile.imwrite(folder / f"{number}.tif", hot)
    mpcache.extract(folder.parent, "c.h5", **tiny.OPTIONS)
    low, high = mpcache.info("c.h5")["backbone"]["preprocessing"]["window"]
    assert 0 <= low < 100
    assert 4000 < high < 5000


def test_bands(folder, assert_shows):
    cube = np.dstack([GREY // 2, RGB[:, :, ::-1], GREY // 3]).astype(np.uint16) * 257
    tifffile.imwrite(folder / "pixels.tif", cube, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(folder / "pages.tif", cube.transpose(2, 0, 1))
    tifffile.imwrite(folder / "array.tif", cube)
    with pytest.raises(MpcacheError, match=r"array\.tif.*5 bands.*--bands"):
        mpcache.extract(folder.parent, "c.h5", **tiny.OPTIONS)
    with pytest.raises(MpcacheError, match="band 6, but it has only 5"):
        mpcache.extract(folder.parent, "c.h5", bands=(6,), **tiny.OPTIONS)
    assert_shows(RGB, bands=(4, 3, 2))


@pytest.mark.parametrize(("kind", "scale"), [(np.uint8, 1), (np.uint16, 257)])
def test_an_infrared_band_tagged_as_alpha_needs_bands(kind, scale, folder, assert_shows):
    tifffile.imwrite(folder / "tile.tif", np.dstack([RGB, GREY]).astype(kind) * scale, photometric="rgb")
    with pytest.raises(MpcacheError, match=r"tile\.tif.*4 bands.*--bands"):
        mpcache.extract(folder.parent, "first.h5", **tiny.OPTIONS)
    assert_shows(RGB, bands=(1, 2, 3))


def test_predict_treats_an_image_as_extract_did(flat_images):
    for path in list(flat_images.rglob("*.png")):
        cube = np.dstack([np.asarray(Image.open(path))] * 2).astype(np.uint16) * 4
        tifffile.imwrite(path.with_suffix(".tif"), cube, photometric="minisblack", planarconfig="contig")
        path.unlink()
    mpcache.extract(flat_images, "c.h5", bands=(5, 6, 4), window=(0, 1020), **tiny.OPTIONS)
    mpcache.probe("c.h5", "run", head="linear")
    predictions = mpcache.predict("run", flat_images)["predictions"]
    assert [row["label"] for row in predictions] == ["blue"] * 10 + ["green"] * 10 + ["red"] * 10


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, folder):
    small = tiny.save(tiny.picture(0), folder / "small.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    (folder / "huge.png").write_bytes(
        small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    )
    Image.new("RGB", (1, 200_000)).save(folder / "strip.png")
    result = mpcache.extract(folder.parent, **tiny.OPTIONS)
    assert result["skipped"] == [
        {"path": "a/huge.png", "reason": "too large: the limit is 250,000,000 pixels"}
    ]


def test_a_fourth_band_in_a_png_is_no_alpha_once_bands_are_given(folder, assert_shows):
    Image.fromarray(np.roll(np.dstack([RGB, GREY // 2]), 1, axis=2)).save(folder / "tile.png")
    assert_shows(RGB, bands=(2, 3, 4))


def test_a_window_applies_to_the_stored_values_or_is_refused(folder, assert_shows):
    twelve_bit = RGB.astype(np.uint16) * 4
    (folder / "scan.jp2").write_bytes(
        imagecodecs.jpeg2k_encode(twelve_bit, bitspersample=12, reversible=True)
    )
    assert_shows(RGB, window=(0, 1020))
    (folder / "scan.pgm").write_bytes(b"P5 50 30 4095\n" + twelve_bit[:, :, 0].astype(">u2").tobytes())
    with pytest.raises(MpcacheError, match=r"scan\.pgm: --window cannot apply"):
        mpcache.extract(folder.parent, "other.h5", window=(0, 1020), **tiny.OPTIONS)


def test_files_that_hold_more_than_their_first_picture_are_named(folder):
    with tifffile.TiffWriter(folder / "with-thumbnail.tif") as tiff:
        tiff.write(RGB)
        tiff.write(RGB[::2, ::2], subfiletype=1)
    tifffile.imwrite(folder / "camera.NEF", RGB)
    for number in range(4):
        tiny.save(tiny.picture(number), folder / f"plain{number}.png")
    for name, mode, size in [
        ("fax.tif", "1", (50, 30)),
        ("sizes.tif", "RGB", (9, 9)),
        ("two.tif", "RGB", (50, 30)),
    ]:
        first = Image.fromarray(RGB).convert(mode)
        first.save(folder / name, save_all=True, append_images=[first.resize(size)])
    result = mpcache.extract(folder.parent, **tiny.OPTIONS)
    assert [skip["path"] for skip in result["skipped"]] == [
        "a/camera.NEF",
        "a/fax.tif",
        "a/sizes.tif",
        "a/two.tif",
    ]


def test_a_multi_band_tiff_is_found_without_a_suffix(folder, assert_shows):
    cube = np.dstack([RGB, RGB]).astype(np.uint16) * 257
    tifffile.imwrite(folder / "tile", cube, photometric="minisblack", planarconfig="contig")
    assert_shows(RGB, bands=(1, 2, 3))


def test_views_of_a_letterboxed_image_are_letterboxed():
    spec = Preprocessing(
        resize_mode="longest", resize=32, crop=32, interpolation="bicubic", crop_offset="round",
        mean=(0, 0, 0), std=(1, 1, 1),
    )  # fmt: skip
    for seed in range(10):
        view = augment(Image.new("RGB", (200, 50), "white"), spec, seed)
        assert view[16].all()
        assert not view[:8].any()


@pytest.mark.parametrize(("mode", "most_bytes_a_pixel"), [("RGBA", 10), ("I;16", 10), ("RGB", 6)])
def test_a_large_image_is_not_copied_over_and_over(mode, most_bytes_a_pixel):
    Image.new(mode, (5000, 5000), (0, 0, 0, 200) if mode == "RGBA" else 0).save("large.png", compress_level=1)
    script = """
import re, imagecodecs
from pathlib import Path
from mpcache.data.images.decoding import decode
from mpcache.specs import Decoding
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
before = peak()
decode(Path("large.png").read_bytes(), Decoding())
print((peak() - before) / 5000**2)
"""
    assert float(tiny.python("-c", script)) < most_bytes_a_pixel


@pytest.mark.parametrize("odd", ["saturated", "other scale", "no data", "two codes"])
def test_an_odd_image_or_codes_for_no_data_do_not_spoil_the_window(odd, folder):
    images = np.random.default_rng(0).uniform(100, 1000, (20, 40, 40)).astype(np.float32)
    if odd == "two codes":
        images[:, :5] = -9999
        images[:, -5:] = -32768
    else:
        images[0] = {"saturated": 65535, "other scale": 60 * images[0], "no data": np.finfo("f4").min}[odd]
    for number, image in enumerate(images):
        tifffile.imwrite(folder / f"{number}.tif", image)
    mpcache.extract(folder.parent, "c.h5", **tiny.OPTIONS)
    assert mpcache.info("c.h5")["backbone"]["preprocessing"]["window"] == pytest.approx([15, 1085], abs=15)
