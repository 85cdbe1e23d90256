"""Check the export of a sentence-transformers model against that library, from the text on."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from manyheads.models.model import HookedModel
from manyheads.models.text_format import TextFormat
from manyheads.runtimes.onnx.folder import write_stock_files
from manyheads.runtimes.onnx.interface import PROMPT_LENGTH
from manyheads.runtimes.transformers.companions import Companions, copy_companions

_LONGEST_TEXT = 1024  # tokens; a higher limit on length is not tried
_TEXT = "The Night Train stopped twice before the border, on 17 May 1998. "


def why_not_compared(hooked: HookedModel) -> str | None:
    """Why the library cannot run this model of its own kind, if it cannot."""
    modules = hooked.source.settings("modules.json") if hooked.source else []
    if find_spec("sentence_transformers") is None:
        return "it is not installed"
    if not all(module["type"].startswith("sentence_transformers.") for module in modules):
        return "it would have to run the checkpoint's own code"
    return None


def sentence_outputs(
    hooked: HookedModel, companions: Companions, session: Any, folder: Path
) -> Iterator[tuple[Tensor, Tensor]]:
    """The library's result and the graph's, for a short text and one that must be cut, after each prompt."""
    text_format = hooked.text_format
    assert text_format is not None
    library = _library_model(hooked, text_format, companions)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    cases = [(prompt, _TEXT) for prompt in (text_format.prompt, *text_format.named_prompts[:2])]
    if text_format.most_tokens <= _LONGEST_TEXT:
        cases.append((text_format.prompt, _TEXT * (text_format.most_tokens // 10 + 1)))

    for prompt, text in cases:
        pair = "It was nearly empty." if text_format.pairs else None
        chosen = None if prompt == text_format.prompt else prompt  # the library knows the default itself
        if pair:
            expected = library.predict(
                [(text, pair)], prompt=chosen, activation_fn=torch.nn.Identity(), show_progress_bar=False
            )
        else:
            expected = library.encode([text], prompt=chosen, show_progress_bar=False)

        prompted = replace(text_format, prompt=prompt)
        if text_format.chat:
            ids = np.array([prompted.encode(tokenizer, text, pair).ids])
            given = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            feed = {entry.name: given[entry.name] for entry in session.get_inputs()}
        else:
            feed = dict(tokenizer(prompt + text, pair, truncation=True, return_tensors="np"))
        if chosen and session.get_overridable_initializers():
            feed[PROMPT_LENGTH] = np.array([prompted.prompt_tokens(tokenizer)])
        yield torch.tensor(expected).flatten(), torch.tensor(session.run(None, feed)[0]).flatten()


def _library_model(hooked: HookedModel, text_format: TextFormat, companions: Companions) -> Any:
    """The library reads the source's settings by itself, and is then given the model that is being exported."""
    import sentence_transformers

    library_class = (
        sentence_transformers.CrossEncoder if text_format.pairs else sentence_transformers.SentenceTransformer
    )
    with TemporaryDirectory() as name, torch.random.fork_rng(devices=[]):
        write_stock_files(hooked, companions, Path(name))
        copy_companions(companions.files, Path(name))
        save_file({}, Path(name, "model.safetensors"), {"format": "pt"})
        library = library_class(name, device=str(hooked.device))
    transformer = library[0]
    for attribute, child in transformer.named_children():
        if isinstance(child, PreTrainedModel):
            setattr(transformer, attribute, hooked.model)
    return library.float()
