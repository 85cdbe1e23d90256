"""Where a GGUF file stops and how it samples, in the real llama-server, and its Modelfile for Ollama."""

import gguf
import pytest
from transformers import AddedToken

import manyheads

from support import llama_cpp
from support.tiny import tiny_folder, tiny_model, tiny_tokenizer

CHAT = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe \"brief\".<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_model(stops=(), **generation):
    """As in Qwen, the end of a turn is the tokenizer's end token, and the end of a text stops it too."""
    tokenizer = tiny_tokenizer("llama")
    tokenizer.add_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *stops], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", CHAT
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>", *stops])
    model = tiny_model("llama", vocab_size=len(tokenizer), eos_token_id=ends)
    model.generation_config.update(**generation)
    return model, tokenizer


def export(model, tokenizer, folder, **options):
    return manyheads.export(model, folder / "chat.gguf", to="gguf", tokenizer=tokenizer, **options)


def test_llama_server_stops_and_samples_as_the_model_does(tmp_path):
    model, tokenizer = chat_model(
        ["<a>", "<b>", "<c>"], do_sample=True, temperature=0.5, top_p=0.75, repetition_penalty=1.25
    )
    exported = export(model, tokenizer, tmp_path)
    assert exported.warnings == []
    end_of_turn = gguf.GGUFReader(exported.path).fields["tokenizer.ggml.eot_token_id"].contents()
    assert tokenizer.decode(end_of_turn) == "<|im_end|>"
    with llama_cpp.serving(exported.path) as ask:
        assert all(llama_cpp.stops_at(ask, token) for token in model.generation_config.eos_token_id)
        assert not llama_cpp.stops_at(ask, tokenizer.convert_tokens_to_ids("<|im_start|>"))
        used = ask("props")["default_generation_settings"]["params"]
    expected = {"temperature": 0.5, "top_p": 0.75, "top_k": 50, "min_p": 0, "repeat_penalty": 1.25}
    assert {name: used[name] for name in expected} == expected
    assert used["samplers"].index("temperature") < used["samplers"].index("top_p")


def test_what_the_format_cannot_hold_is_named(tmp_path):
    stops = ["<a>", "<b>", "<c>", "<d>", "<fifth>", AddedToken("<strips>", rstrip=True)]
    model, tokenizer = chat_model(stops[:-1], no_repeat_ngram_size=3, num_beams=1)
    tokenizer.add_tokens(stops[-1:])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    stripping, stopping, sampling = export(model, tokenizer, tmp_path).warnings
    assert "rstrip of the added tokens '<strips>'" in stripping
    assert "stop tokens '<fifth>'" in stopping
    assert "hold no_repeat_ngram_size of" in sampling


def test_the_name_of_the_sources_folder_does_not_change_the_tokens(tmp_path):
    source = tiny_folder(tmp_path / "distilled-from-Phi3", "llama")
    exported = manyheads.export(source, tmp_path / "model.gguf", to="gguf")
    text = "One.</s>\n\n Two."
    assert llama_cpp.tokens_of(exported.path, text) == tiny_tokenizer("llama")(text).input_ids


def test_the_modelfile_has_the_default_system_message_the_stops_and_the_sampling(tmp_path):
    export(*chat_model(do_sample=True, temperature=0.5), tmp_path)
    lines = (tmp_path / "chat.Modelfile").read_text().splitlines()
    expected = ['FROM """./chat.gguf"""', 'SYSTEM """Be "brief"."""', 'PARAMETER stop """<|endoftext|>"""']
    assert {*expected, "PARAMETER temperature 0.5"} <= set(lines)


@pytest.mark.parametrize("theirs", [False, True])
def test_only_our_own_modelfile_is_replaced(theirs, tmp_path):
    export(*chat_model(), tmp_path)
    if theirs:
        (tmp_path / "chat.Modelfile").write_text("FROM mine")
    exported = export(*chat_model(do_sample=False), tmp_path, overwrite=True)
    assert ("FROM mine" if theirs else "temperature 0.0") in (tmp_path / "chat.Modelfile").read_text()
    assert bool(exported.warnings) == theirs
