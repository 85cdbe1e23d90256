"""The figures in docs/media.md: `python -m benchmarks.media vision MODEL`, or `speech MODEL`.

The photographs are scikit-image's, and espeak-ng reads the speech out of the corpora in MANYHEADS_TEST_DATA.
"""

import argparse
import re
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path
from statistics import fmean, median

import torch
import transformers
from PIL import Image

import manyheads
from benchmarks.judging import CORPORA
from manyheads.files.media.items import MediaItem
from manyheads.files.media.sound import read_sound

FITTED_PHOTOS = (
    "astronaut.png",
    "brick.png",
    "chelsea.png",
    "coins.png",
    "hubble_deep_field.jpg",
    "motorcycle_left.png",
    "page.png",
    "retina.jpg",
    "grass.png",
)
SCORED_PHOTOS = (
    "camera.png",
    "coffee.png",
    "rocket.jpg",
    "ihc.png",
    "gravel.png",
    "moon.png",
    "clock_motion.png",
    "text.png",
)
CROPS = 12  # of each scored photograph
RATE = 16000


def photo(name: str) -> Path:
    return Path(str(files("skimage") / "data" / name))


def crops(names: tuple[str, ...], seed: int) -> list[Image.Image]:
    """Each side keeps from half to all of its length."""
    generator = torch.Generator().manual_seed(seed)
    cut = []
    for image in (Image.open(photo(name)).convert("RGB") for name in names):
        for size, across, down in torch.rand(CROPS, 3, generator=generator).tolist():
            width, height = ((0.5 + size / 2) * side for side in image.size)
            left, top = across * (image.width - width), down * (image.height - height)
            cut.append(image.crop((left, top, left + width, top + height)))
    return cut


def vision(name: str, remove: str) -> None:
    census = manyheads.inspect(name, data=[photo(each) for each in FITTED_PHOTOS])
    layers: dict[str, list[float]] = {}
    for head in census.heads:
        layers.setdefault(head.id.partition("H")[0], []).append(head.scores["distance"])
    print("Mean distance by layer:", *(f"{fmean(row):.1f}" for row in layers.values()))
    print("Least distance by layer:", *(f"{min(row):.1f}" for row in layers.values()))

    intact = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    fitted_on = {
        "other photographs": [photo(each) for each in FITTED_PHOTOS],
        "other crops of the same photographs": crops(SCORED_PHOTOS, seed=1),
    }
    pixels = processor(images=crops(SCORED_PHOTOS, seed=0), return_tensors="pt").pixel_values
    expected = torch.cat([intact(part).logits for part in pixels.split(8)])
    sure = expected.softmax(-1).amax(-1) > 0.5
    for title, data in fitted_on.items():
        pruned = manyheads.prune(name, remove=remove, data=data).model
        same = torch.cat([pruned(part).logits for part in pixels.split(8)]).argmax(-1) == expected.argmax(-1)
        print(
            f"Fitted on {title}: {same.float().mean():.1%} of {len(same)} crops agree, and "
            f"{same[sure].float().mean():.1%} of the {sure.sum()} that the intact model is sure of.",
            flush=True,
        )


def speak(folder: Path, first: int, count: int) -> list[Path]:
    """Passages of about 25 seconds, in several voices."""
    words = re.sub(
        r"[_*]", "", (CORPORA / "books/pride_and_prejudice.txt").read_text(encoding="utf-8")
    ).split()
    paths = []
    for number in range(first, first + count):
        passage = " ".join(words[3000 + 900 * number :][:62])
        paths.append(folder / f"{number}.wav")
        voice = ("en-us", "en-gb", "en-us+f3", "en-gb+m3")[number % 4]
        subprocess.run(
            ["espeak-ng", "-v", voice, "-s", "160", "-w", paths[-1], "--stdin"],
            input=passage.encode(),
            check=True,
        )
    return paths


def speech(name: str, remove: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        census = manyheads.inspect(name, data=speak(Path(scratch), 0, 3))
        scored = sorted(
            (head for head in census.heads if "alignment" in head.scores),
            key=lambda head: -head.scores["alignment"],
        )
        published = {
            f"cross.L{layer}H{head}"
            for layer, head in transformers.GenerationConfig.from_pretrained(name).alignment_heads
        }
        print(
            *(
                f"{head.id}{'*' * (head.id in published)} {head.scores['alignment']:.2f}"
                for head in scored[:16]
            )
        )
        print(
            f"{sum(head.id in published for head in scored[:10])} of {len(published)} are in the first 10.",
            flush=True,
        )
        if remove == "0":
            return

        edited = manyheads.prune(name, remove=remove, data=speak(Path(scratch), 10, 20))
        edited.save(Path(scratch, "pruned"))
        print(f"Word error rate against the intact transcripts: {edited.after.word_error_rate:.1%}")
        recognisers = [
            transformers.pipeline("automatic-speech-recognition", source, trust_remote_code=True)
            for source in (name, f"{scratch}/pruned")
        ]
        shifts = []
        for path in speak(Path(scratch), 50, 4):
            samples = read_sound(MediaItem(path, path.name), 0, 30, RATE)
            words = [
                recognise(samples.copy(), return_timestamps="word")["chunks"] for recognise in recognisers
            ]
            texts = [[word["text"] for word in side] for side in words]
            once = [text for text in texts[0] if texts[0].count(text) == texts[1].count(text) == 1]
            starts = [{word["text"]: word["timestamp"][0] for word in side} for side in words]
            shifts += [abs(starts[0][text] - starts[1][text]) for text in once]
        print(f"Of {len(shifts)} words, the start moves by {median(shifts):.2f} s in the median,", end=" ")
        print(f"and by at most 0.1 s for {fmean(shift <= 0.1001 for shift in shifts):.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["vision", "speech"])
    parser.add_argument("model")
    parser.add_argument("--remove", default="25%")
    arguments = parser.parse_args()
    with torch.no_grad():
        {"vision": vision, "speech": speech}[arguments.kind](arguments.model, arguments.remove)
