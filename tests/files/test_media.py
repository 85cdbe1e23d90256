"""Images and sound as people save them."""

import numpy as np
import pytest
import soundfile
from PIL import Image

import manyheads
from manyheads.files.media import MediaItem, find_media, read_image, read_sound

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
    for name in ("a.png", "a.txt", "._a.png", "b.heic"):
        (tmp_path / name).write_text("A red\r\ncat.\r\n", encoding="utf-8-sig")
    notes = []
    [item] = find_media(tmp_path, "images", notes)
    assert item.read_text(None) == "A red cat."
    assert "b.heic" in notes[0]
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
