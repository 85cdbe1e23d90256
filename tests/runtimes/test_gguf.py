"""GGUF files of tiny models, in the real llama.cpp."""

import re

import gguf
import pytest
import torch

import manyheads
from manyheads import ManyheadsError
from manyheads.models.model import HookedModel
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep

from support import llama_cpp
from support.tiny import prose, tiny_model, tiny_tokenizer

EXACT = 2e-3  # llama.cpp saves log-probabilities in 16 bits


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=40
)
YARN = {"factor": 4.0, "original_max_position_embeddings": 40}


@pytest.fixture
def export(tmp_path):
    def write(model, precision="f32", **options):
        llama_cpp.require()
        options.setdefault("tokenizer", tiny_tokenizer("llama"))
        return manyheads.export(model, tmp_path / "model.gguf", to="gguf", precision=precision, **options)

    return write


def pruned(family, heads, **settings):
    model = tiny_model(family, num_hidden_layers=3, **settings)
    return manyheads.prune(model, remove_heads=heads, fit="none").model


def field(exported, key):
    return gguf.GGUFReader(exported.path).fields[f"{exported.architecture}.{key}"].contents()


@pytest.mark.parametrize(
    ("family", "settings", "architecture"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, "llama"),
        ("llama", LLAMA3, "llama"),
        ("llama", rope("linear", factor=2.0), "llama"),
        ("qwen2", rope("yarn", **YARN), "qwen2"),
        ("qwen3", rope("yarn", **YARN, attention_factor=1.5), "qwen3"),
    ],
)
def test_llama_cpp_computes_what_the_model_does(export, family, settings, architecture):
    exported = export(tiny_model(family, **settings))
    assert (exported.architecture, exported.notes, exported.warnings) == (architecture, [], [])
    assert exported.checked < EXACT
    assert exported.bytes == exported.path.stat().st_size


def test_uneven_layers_keep_their_saving_and_the_models_perplexity(export, tmp_path):
    model = pruned("llama", "L0H0,L0H1,L1H0,L1H1,L1H2,L1H3", **LLAMA3)
    exported = export(model)
    assert (exported.architecture, exported.notes) == ("deci", [])
    assert field(exported, "attention.head_count") == [2, 0, 4]
    assert field(exported, "attention.head_count_kv") == [1, 0, 2]

    text = tmp_path / "text.txt"
    text.write_text(prose()[0].strip())
    arguments = ["-m", exported.path, "-f", text, "-c", 64, "-b", 64, "--chunks", 1, "-t", 1]
    # On a busy machine llama.cpp can exit before its last lines are printed.
    runs = (llama_cpp.run("llama-perplexity", *arguments) for _ in range(8))
    printed = next(filter(None, (re.search(r"PPL = ([\d.]+)", run.stdout + run.stderr) for run in runs)))
    ids = torch.tensor(tiny_tokenizer("llama")(text.read_text()).input_ids[:64])
    expected = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 32:-1], ids[33:]).exp().item()
    assert float(printed[1]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("family", "heads", "settings", "architecture", "written", "silent"),
    [
        ("qwen2", "L0H0,L0H2,L1H0,L1H3,L2H1,L2H2", {}, "llama", 2, None),
        ("qwen2", "L0H0,L2H0,L2H1", {}, "deci", [4, 4, 2], "1 more heads and 0 more KV"),
        ("llama", "L0H0,L0H1,L0H2,L0H3", {}, "deci", [1, 4, 4], "1 more heads and 1 more KV"),
        (
            "llama",
            "L2H0,L2H1,L2H2,L2H3",
            {"attention_bias": True},
            "deci",
            [4, 4, 1],
            "1 more heads and 1 more KV",
        ),
        ("qwen3", "L0H0,L0H1,L1H3", {}, "qwen3", 4, "3 more heads and 1 more KV"),
    ],
)
def test_a_shape_that_llama_cpp_cannot_state_is_padded_at_a_stated_cost(
    export, family, heads, settings, architecture, written, silent
):
    model = pruned(family, heads, **settings)
    exported = export(model)
    assert (exported.architecture, field(exported, "attention.head_count")) == (architecture, written)
    assert exported.checked < EXACT
    assert [silent in note for note in exported.notes] == ([True] if silent else [])
    if family == "qwen3":
        added = (
            sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(exported.path).tensors)
            - model.num_parameters()
        )
        assert f"{added:,} parameters" in exported.notes[0]


def test_a_sliding_window_becomes_the_files_context(export):
    exported = export(tiny_model("mistral", sliding_window=24))
    assert field(exported, "context_length") == 24
    assert "sliding window" in exported.notes[0]
    assert exported.checked < EXACT


def test_a_bfloat16_model_is_checked_in_float32_and_left_as_it_was(export):
    model = tiny_model("llama", dtype=torch.bfloat16)
    assert export(model).checked < EXACT
    assert model.dtype == torch.bfloat16


def test_lower_precisions_are_smaller_and_still_close(export):
    half, eighth = (export(tiny_model("llama"), precision, overwrite=True) for precision in ("f16", "q8_0"))
    assert eighth.bytes < half.bytes
    assert half.checked < 0.02 < eighth.checked < 0.5
    assert eighth.notes == [
        "2 matrices are in f16, because q8_0 needs rows whose length is a multiple of 32."
    ]


def test_a_file_that_fails_its_check_does_not_replace_the_earlier_one(export, tmp_path):
    model = tiny_model("llama")
    (tmp_path / "model.gguf").write_bytes(b"GGUF of someone else's")
    with pytest.raises(ManyheadsError, match="did not write"):
        export(model, overwrite=True)
    (tmp_path / "model.gguf").unlink()
    earlier = export(model).path.read_bytes()
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *given: 0 * given[2])
    with pytest.raises(ManyheadsError, match="nothing was written"):
        export(model, overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_llama_server_chats_through_the_files_template(export):
    model, tokenizer = tiny_model("llama"), tiny_tokenizer("llama")
    tokenizer.chat_template = "<s>{% for turn in messages %}Q: {{ turn.content }}\n{% endfor %}A:"
    llama_cpp.writing_letters_only(model, tokenizer)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist()
    exported = export(model, tokenizer=tokenizer)
    with llama_cpp.serving(exported.path) as ask:
        answer = ask("v1/chat/completions", {"messages": chat, "max_tokens": 8, "temperature": 0})
    assert answer["usage"]["prompt_tokens"] == ids.shape[1]
    assert answer["choices"][0]["message"]["content"] == tokenizer.decode(expected)
    assert exported.command.startswith("llama-cli -m ")


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("gpt2", {}, "gpt2"),
        ("llama", {"auto": "ForSequenceClassification"}, "classifier"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", rope("dynamic", factor=2.0), "dynamic"),
        ("llama", rope("yarn", **YARN, beta_fast=16.0), "beta_fast"),
        ("qwen3", LLAMA3, "llama3"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_what_llama_cpp_cannot_express_is_refused_by_name(family, settings, named, tmp_path):
    with pytest.raises(ManyheadsError, match=named):
        manyheads.export(
            tiny_model(family, **settings), tmp_path / "m.gguf", to="gguf", tokenizer=tiny_tokenizer()
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("to", "name"), [("gguf", "m.gguf"), ("onnx", "m")])
def test_a_window_for_each_head_is_refused_by_name(to, name, tmp_path):
    model = tiny_model("llama")
    hooked = HookedModel(model, None, "tiny")
    set_keeps(hooked.layers[0], [Keep(8), Keep()])
    with pytest.raises(ManyheadsError, match="window for each head"):
        manyheads.export(model, tmp_path / name, to=to, tokenizer=tiny_tokenizer())


def test_a_weight_beyond_the_range_of_f16_is_refused(tmp_path):
    model = tiny_model("llama")
    model.lm_head.weight.data[0, 0] = 1e5
    with pytest.raises(ManyheadsError, match="--precision f32"):
        manyheads.export(model, tmp_path / "m.gguf", to="gguf", tokenizer=tiny_tokenizer())
