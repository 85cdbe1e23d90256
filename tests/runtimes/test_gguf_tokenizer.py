"""llama.cpp's tokens for each kind of tokenizer, trained here on text of the kinds that tell them apart."""

import json

import gguf
import pytest
import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2

import manyheads
from manyheads import ManyheadsError

from support import llama_cpp
from support.tiny import prose, tiny_model

VOCABULARY = 700
HARD = (
    "I'M sure it's 1234567 or 3.14159, in 2024.\n\n\ndef camelCase(x):\n    return x/2 +  10  # </path/>\r\n\tok?"
    " 🙂👍🏽 今天的天气很好。 naïve"
)
TEXT = f"{prose()[0]}{HARD} Ωμέγα 鳥"
TRAINING = [*prose()[:8], *[HARD] * 20]
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(*steps, use_regex=False, ignore_merges=False, normalizer=None):
    """Its merges are learned across word boundaries, so that the wrong pre-tokenizer gives other tokens."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 20,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=alphabet,
        max_token_length=5,
    )
    tokenizer.train_from_iterator(TRAINING, trainer)
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def write(tokenizer, folder):
    model = tiny_model("llama", vocab_size=VOCABULARY, num_hidden_layers=1)
    return manyheads.export(model, folder / "model.gguf", to="gguf", tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("name", "steps", "options"),
    [
        ("gpt-2", [], {"use_regex": True}),
        ("smollm", [pre_tokenizers.Digits(individual_digits=True)], {"use_regex": True}),
        ("llama-bpe", [split(LLAMA3)], {"ignore_merges": True}),
        ("smaug-bpe", [split(LLAMA3)], {}),
        ("qwen2", [split(QWEN2)], {"normalizer": normalizers.NFC()}),
        ("tekken", [split(TEKKEN)], {"ignore_merges": True}),
    ],
)
def test_a_byte_level_tokenizer_is_known_by_its_definition(name, steps, options, tmp_path):
    tokenizer = byte_level(*steps, **options)
    exported = write(tokenizer, tmp_path)
    assert gguf.GGUFReader(exported.path).fields["tokenizer.ggml.pre"].contents() == name
    text = f"{TEXT}<think>hm</s>"
    assert llama_cpp.tokens_of(exported.path, text) == tokenizer(text).input_ids
    assert exported.warnings == []


@pytest.mark.parametrize("form", ["metaspace", "normalizer", "no space"])
def test_a_sentencepiece_tokenizer_gives_the_same_tokens(form, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    tokenizer = transformers.LlamaTokenizer.from_pretrained(
        tmp_path, add_bos_token=True, add_prefix_space=form != "no space"
    )
    if form == "normalizer":
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        backend = Tokenizer.from_str(json.dumps(definition | {"pre_tokenizer": None}))
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
        )
    exported = write(tokenizer, tmp_path)
    assert llama_cpp.tokens_of(exported.path, TEXT) == tokenizer(TEXT).input_ids
    assert exported.warnings == []


@pytest.mark.parametrize(
    ("steps", "options", "named"),
    [
        ([split(r"\w+")], {}, "splits text unlike"),
        ([], {"use_regex": True, "normalizer": normalizers.Lowercase()}, "Lowercase"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(steps, options, named, tmp_path):
    with pytest.raises(ManyheadsError, match=named):
        write(byte_level(*steps, **options), tmp_path)


def test_other_tokens_in_llama_cpp_are_warned_of(tmp_path):
    llama_cpp.require()
    tokenizer = byte_level(use_regex=True)
    tokenizer.add_tokens([transformers.AddedToken("grandson", lstrip=True)])
    foreseen, found = write(tokenizer, tmp_path).warnings
    assert "lstrip of the added tokens 'grandson'" in foreseen
    assert "grandson" in found
