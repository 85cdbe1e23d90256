"""Models and tokenizers for the tests of circuits, rankings and traces."""

import re
from contextlib import contextmanager
from importlib.resources import files

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from manyheads.data.tokenizing import Tokenizing
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model

from support.tiny import prose, tiny_tokenizer


@contextmanager
def reading(model, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer(model.config.model_type)
    with open_model(model, tokenizer, LoadOptions()) as hooked:
        yield Tokenizing(hooked)


def short_examples(tokenizing, lengths=(60, 25, 40)):
    return [tokenizing.encode(line[:length]).example for line, length in zip(prose(), lengths, strict=False)]


def without_biases(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.zero_()
    return model


def word_tokenizer():
    """One token for each word of the built-in probes."""
    source = "".join(
        files("manyheads.data.probes").joinpath(name).read_text() for name in ("templates.py", "grammar.py")
    )
    words = dict.fromkeys(
        ["<s>", "<pad>", "</s>", "<unk>", *map(str, range(21)), *re.findall(r"[A-Za-z]+|\S", source)]
    )
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>"
    )
