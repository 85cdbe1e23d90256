"""The layout of all that a release saves, as plain data from which a tiny instance can be rebuilt."""

import json
import zlib
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import manyheads
from manyheads.api.edited import Edited
from manyheads.data.corpus import Corpus, DataOptions
from manyheads.edit import pipeline
from manyheads.edit.request import Request, Text
from manyheads.edit.working_copy import working_copy
from manyheads.loading.checkpoint import LoadOptions
from manyheads.models.kinds import auto_class_name
from manyheads.models.windows import set_keeps

from support.tiny import tiny_model
from support.windowed import mixed, random_rounding

FROZEN = Path(__file__).parents[1] / "release/frozen"
_IDS = torch.tensor([[5, 9, 14, 20, 9, 2]])


def formula_weights(shapes):
    """Weights from their names alone, in arithmetic that is exact everywhere, so that none need be stored."""

    def tensor(name, shape):
        place = torch.arange(torch.Size(shape).numel())
        return (((place * place * 31 + place * 17 + zlib.crc32(name.encode())) % 1021 - 510) / 1024).view(
            shape
        )

    weights = {name: tensor(name, shape) for name, shape in shapes.items()}
    # The tables for rounding are float32 stored as int32.
    return {name: each.view(torch.int32) if ".rounding." in name else each for name, each in weights.items()}


def rebuild(description, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(description["config"]))
    save_file(formula_weights(description["tensors"]), folder / "model.safetensors", {"format": "pt"})
    return folder


def some_logits(model, repeats=1):
    decoder = {"decoder_input_ids": _IDS[:, :3]} if model.config.is_encoder_decoder else {}
    return model(input_ids=_IDS.repeat(1, repeats), **decoder).logits.flatten()[-8:].tolist()


def _shapes(path):
    return {name: list(tensor.shape) for name, tensor in load_file(path).items()}


def _describe(edited, folder):
    edited.save(folder)
    description = {
        "config": json.loads((folder / "config.json").read_text()),
        "tensors": _shapes(folder / "model.safetensors"),
        "heads": sorted(head for layer in edited.groups for group in layer for head in group),
    }
    # The truth is what transformers makes of the folder, with the modeling file that this release wrote.
    auto = getattr(transformers, auto_class_name(edited.model))
    return description | {
        "repeats": 3,
        "logits": some_logits(auto.from_pretrained(rebuild(description, folder), trust_remote_code=True), 3),
    }


def checkpoints(scratch):
    """What the present version of the record adds to the earlier ones."""

    def set_bits(job, *_):
        for layer in job.hooked.live_layers:
            set_keeps(layer, mixed(layer), random_rounding(job.hooked, layer))
        return pipeline.Outcome()

    def windowed(model):
        edit = SimpleNamespace(settings=None, measure=id, choose=id, apply=set_bits)
        with working_copy(model, None, LoadOptions(), "window", inplace=False, needs_text=False) as working:
            request = Request("window", {}, DataOptions(), 0, None)
            return Edited._of(pipeline.run(edit, request, working, Text(Corpus([], [], 0))))

    pruned = manyheads.prune(tiny_model("gpt2"), remove_heads="L0H1 L1H0 L1H2", fit="none").model
    edits = {
        "bits-llama": windowed(tiny_model("llama")),
        "bits-gemma3": windowed(tiny_model("gemma3_text")),
        "bits-gpt2-pruned": windowed(pruned),
    }
    return {name: _describe(edited, scratch / name) for name, edited in edits.items()}


def run_verbs(source, scratch):
    """Each verb's result on the frozen checkpoint `source`. Its unfinished work lies in a folder of its name."""
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(512)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    keywords = {
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w0"),
        "data": [" ".join(f"w{row * place % 500 + 4}" for place in range(16)) for row in range(1, 40)],
        "tokens": 256,
        "context": 16,
        "device": "cpu",
    }
    with chdir(scratch):
        rebuild(source, Path("source"))
        return {
            "prune": manyheads.prune("source", keep=4, uniform=True, resume="prune", **keywords),
            "share": manyheads.share("source", kv_heads=1, resume="share", **keywords),
            "heal": manyheads.heal("source", teacher="source", steps=2, resume="heal", **keywords),
        }


def journals(source, scratch):
    """For each verb, the manifest and the stages that it leaves."""
    found = {}
    for verb in run_verbs(source, scratch):
        manifest = json.loads((scratch / verb / "manyheads-resume.json").read_text())
        manifest["inputs"]["config"] = "depends on the version of transformers"
        stages = {path.stem: _shapes(path) for path in (scratch / verb).glob("*.safetensors")}
        found[verb] = {"manifest": manifest, "stages": stages}
    return found
