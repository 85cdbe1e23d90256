"""Images and sound as people save them."""

import os
import subprocess
import sys

import av
import numpy as np
import pillow_heif
import pytest
import soundfile
import tifffile
from PIL import Image

import manyheads
from manyheads.files.media.images import read_image
from manyheads.files.media.items import MediaItem, find_media
from manyheads.files.media.sound import read_sound, sound_seconds

from support.tiny_media import RATE, media_data, media_model, media_processor

GREY = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)


def turned(path):
    image = Image.fromarray(np.rot90(GREY))
    exif = image.getexif()
    exif[0x0112] = 6  # a camera that was held upright
    image.save(path, exif=exif)


@pytest.mark.parametrize(
    "save",
    [
        turned,
        lambda path: Image.fromarray(GREY).convert("P").save(path),
        lambda path: Image.fromarray(GREY).convert("RGBA").save(path),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 256).save(path),
    ],
)
def test_an_image_reads_as_a_viewer_shows_it(save, tmp_path):
    save(tmp_path / "photo.PNG")
    [item] = find_media(tmp_path, "images", [])
    assert (np.asarray(read_image(item)) == GREY[..., None]).all()


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "a.avif", "a.jfif"])
def test_what_phones_and_browsers_save_is_read_upright(name, tmp_path):
    pillow_heif.register_heif_opener()
    image = Image.fromarray(np.rot90(GREY.repeat(8, 0).repeat(8, 1))).convert("RGB")
    exif = image.getexif()
    exif[0x0112] = 6
    image.save(tmp_path / name, exif=exif.tobytes(), quality=95)
    [item] = find_media(tmp_path, "images", [])
    assert np.abs(np.asarray(read_image(item), int)[4::8, 4::8, 0] - GREY).max() < 8


@pytest.mark.parametrize(
    ("values", "error"),
    [
        (GREY.astype(np.uint16) << 4, 0),
        (np.stack([GREY.astype(np.uint16) << 4] * 3, -1), 15),
        (GREY.astype(np.int32), 0),
        (GREY.astype(np.int32) << 8, 0),
        (GREY.astype(np.uint32) << 24, 0),
        ((GREY.astype(np.int16) << 4) - 1024, 0),
        (GREY.astype(np.float32) / 255, 0),
    ],
    ids=["12 bits", "12-bit colour", "8 of 32", "16 of 32", "32 bits", "signed", "fractions"],
)
def test_a_deep_tiff_is_as_bright_as_its_picture(values, error, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values)
    [item] = find_media(tmp_path, "images", [])
    assert np.abs(np.asarray(read_image(item), int) - GREY[..., None]).max() <= error


READ_A_PHOTO = """
import sys
from pathlib import Path
from manyheads.files.media.images import MediaItem, read_image
print(*read_image(MediaItem(Path(sys.argv[1]), "")).size, Path("/proc/self/status").read_text().split("VmHWM:")[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_photo_of_108_megapixels_is_never_held_whole(tmp_path):
    Image.new("L", (12_000, 9_000), 128).save(tmp_path / "a.jpg")
    command = [sys.executable, "-W", "error", "-c", READ_A_PHOTO, tmp_path / "a.jpg"]
    width, height, kibibytes = map(int, subprocess.check_output(command).split()[:3])
    assert (width, height) == (3000, 2250)
    assert kibibytes < 150 * 1024


def record(path, samples, codec, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
        frame.rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


def flac_from_a_pipe(path, samples):
    soundfile.write(path, samples, RATE)
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # The count of samples, which a writer to a pipe cannot go back to fill in.
    path.write_bytes(content)


def mp3_without_its_length(path, samples):
    soundfile.write(path, samples, RATE, bitrate_mode="VARIABLE", compression_level=0)
    path.write_bytes(path.read_bytes().replace(b"Xing", bytes(4), 1))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.flac", flac_from_a_pipe),
        ("a.mp3", mp3_without_its_length),
        ("memo.m4a", lambda path, samples: record(path, samples, "aac")),
        ("a.aif", lambda path, samples: soundfile.write(path, samples, RATE, format="AIFF")),
        ("caf\udce9 10:30.wav", lambda path, samples: soundfile.write(os.fsencode(path), samples, RATE)),
    ],
    ids=["flac", "mp3", "m4a", "aif", "Latin-1 name"],
)
def test_a_recording_is_heard_to_its_end(name, save, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 2 * RATE)
    save(tmp_path / name, np.concatenate([noise, np.zeros(31 * RATE), tone(RATE, 2)]))
    [item] = find_media(tmp_path, "sound", [])
    assert item.name.isprintable()
    assert sound_seconds(item, RATE) == pytest.approx(35, abs=0.2)
    last = read_sound(item, 30, 30, RATE)
    assert len(last) / RATE == pytest.approx(5, abs=0.2)
    assert np.argmax(last > 0.25) / RATE == pytest.approx(3, abs=0.15)


def test_what_is_transparent_is_white():
    assert np.asarray(read_image(MediaItem(Image.new("RGBA", (2, 2)), "clear"))).min() == 255


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 44100, 2), ("a.flac", 8000, 1), ("a.WAV", RATE, 1)]
)
def test_sound_is_read_as_one_channel_at_the_models_rate(name, rate, channels, tmp_path):
    soundfile.write(tmp_path / name, np.stack([tone(rate, 2)] * channels, 1), rate)
    [item] = find_media(tmp_path / name, "sound", [])
    assert np.abs(read_sound(item, 1, 30, RATE) - tone(RATE)).max() < 1e-3


@pytest.mark.parametrize(("name", "medium"), [("cut.jpg", "images"), ("cut.wav", "sound")])
def test_a_damaged_file_is_named(name, medium, tmp_path):
    (tmp_path / name).write_bytes(b"RIFF")
    [item] = find_media(tmp_path, medium, [])
    with pytest.raises(manyheads.ManyheadsError, match=f"{name} cannot be read"):
        read_image(item) if medium == "images" else read_sound(item, 0, 1, RATE)


def test_a_folder_says_what_was_not_read(tmp_path):
    for name in ("a.png", "a.txt", "._a.png", "b.psd"):
        (tmp_path / name).write_text("A red\r\ncat.\r\n", encoding="utf-8-sig")
    notes = []
    [item] = find_media(tmp_path, "images", notes)
    assert item.read_text(None) == "A red cat."
    assert "b.psd" in notes[0]
    with pytest.raises(manyheads.ManyheadsError, match=r"holds none.*\.wav"):
        find_media(tmp_path, "sound", [])


def test_subfolders_that_name_classes_give_the_accuracy(tmp_path):
    model, processor, images = media_model("vit"), media_processor("vit"), media_data("vit")
    answers = model(**processor(images=images, return_tensors="pt")).logits.argmax(-1).tolist()
    for index, image in enumerate(images):
        folder = tmp_path / model.config.id2label[(answers[index] + (index < 3)) % 3]
        folder.mkdir(exist_ok=True)
        image.save(folder / f"{index}.png")
    assert manyheads.compare(model, model, tokenizer=processor, data=tmp_path).models[0].accuracy == 0.7


def test_a_transcript_beside_a_recording_is_what_errors_are_counted_against(tmp_path):
    model, processor = media_model("whisper"), media_processor("whisper")
    soundfile.write(tmp_path / "a.wav", tone(RATE), RATE)
    compared = {"tokenizer": processor, "data": tmp_path}
    assert manyheads.compare(model, model, **compared).models[0].word_error_rate == 0
    (tmp_path / "a.txt").write_text("zebu " * 20)
    assert manyheads.compare(model, model, **compared).models[0].word_error_rate == 1


def test_a_plot_replaces_no_photo_and_is_not_read_as_one(tmp_path):
    for index, image in enumerate(media_data("vit")[:5]):
        image.save(tmp_path / f"{index}.png")
    photo = (tmp_path / "0.png").read_bytes()
    ranking = manyheads.rank(media_model("vit"), tokenizer=media_processor("vit"), data=tmp_path, curve=True)
    with pytest.raises(manyheads.ManyheadsError, match="would be lost"):
        ranking.save_curve(tmp_path / "0.png")
    assert (tmp_path / "0.png").read_bytes() == photo
    for _ in range(2):
        ranking.save_curve(tmp_path / "curve.png")
    assert len(find_media(tmp_path, "images", [])) == 5
