"""Check a graph in ONNX Runtime against the model, on other sizes than it was traced with."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.models.batch import Batch, Example
from manyheads.models.kinds import Kind
from manyheads.models.media import Medium, image_example, noise_pixels
from manyheads.models.model import HookedModel
from manyheads.runtimes.onnx.sentence_check import sentence_outputs, why_not_compared
from manyheads.runtimes.onnx.tracing import GRAPH_FILE
from manyheads.runtimes.transformers.companions import Companions

_TOLERANCE = 1e-3  # times the largest output, where that is above 1
_LONGEST_TEXT = 48
_ERRORS_ONLY = 3
_TEXTS = [
    (
        "The night train stopped twice before the border, and both times nobody got on.",
        "It was nearly empty.",
    ),
    ("What a fine morning!", None),
    ("He lost the first three games, and asked to change the rules.", None),
]


def check_in_onnx_runtime(hooked: HookedModel, companions: Companions, folder: Path) -> float:
    """The largest difference between the graph's outputs and the model's own."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ERRORS_ONLY
    try:
        session = onnxruntime.InferenceSession(
            folder / GRAPH_FILE, options, providers=["CPUExecutionProvider"]
        )
        pairs = list(_outputs_of_both(hooked, session))
        if hooked.text_format and not why_not_compared(hooked):
            pairs += sentence_outputs(hooked, companions, session, folder)
    except _runtime_errors() as error:
        reason = str(error).strip().splitlines()[0]
        raise ManyheadsError(
            f"ONNX Runtime could not run the graph, so nothing was written ({reason}); upgrade onnxruntime"
        ) from error

    differences = [
        (found - expected.cpu()).abs().max() if found.shape == expected.shape else torch.tensor(torch.inf)
        for expected, found in pairs
    ]
    difference = torch.stack(differences).max().item()
    scale = max(1.0, *(expected.abs().max().item() for expected, _ in pairs))
    if not difference <= _TOLERANCE * scale:
        raise ManyheadsError(
            f"in ONNX Runtime the graph's outputs differ from the model's own by {difference:.3g}, so nothing was "
            "written; run this model in transformers"
        )
    return difference


def _runtime_errors() -> tuple[type[Exception], ...]:
    """ONNX Runtime has a class for each kind of failure, and they share no base but Exception."""
    members = vars(onnxruntime.capi.onnxruntime_pybind11_state).values()
    return tuple(member for member in members if isinstance(member, type) and issubclass(member, Exception))


def _outputs_of_both(hooked: HookedModel, session: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The model's outputs and the graph's: for a padded batch, for one row, and for steps through the cache."""
    examples = _examples(hooked)
    for batch in [*hooked.batches(examples, sys.maxsize), *hooked.batches(examples[:1])]:
        expected = hooked.outputs(batch)
        outputs = [torch.tensor(output) for output in session.run(None, _feed(session, batch))]
        found = outputs[0]
        if hooked.kind == Kind.SPANS:
            expected = expected.mT
            found = torch.stack(outputs, -1)
        real = batch.mask.cpu() if expected.ndim == 3 else slice(None)
        yield expected.cpu()[real], found[real]

    cache_names = [entry.name for entry in session.get_inputs() if entry.name.startswith("past")]
    if cache_names:
        [batch] = hooked.batches(examples[:1])
        expected = hooked.outputs(batch)
        feed = _feed(session, batch)
        ids = feed["input_ids"]
        length = ids.shape[1]
        for start, end in ((0, length // 2), (length // 2, length - 1), (length - 1, length)):
            feed |= {"input_ids": ids[:, start:end], "attention_mask": np.ones_like(ids[:, :end])}
            logits, *cache = session.run(None, feed)
            feed |= dict(zip(cache_names, cache, strict=True))
            yield expected[:, start:end], torch.tensor(logits)


def _examples(hooked: HookedModel) -> list[Example]:
    if hooked.medium == Medium.IMAGES:
        return [image_example(hooked.model, pixels) for pixels in noise_pixels(hooked.tokenizer, 3)]
    examples = []
    for text, pair in _TEXTS:
        encoding = hooked.tokenizer(
            text, pair, truncation=True, max_length=min(_LONGEST_TEXT, hooked.context)
        )
        type_ids = None if hooked.causal else encoding.get("token_type_ids")
        examples.append(Example(Tokenizing(hooked).checked(encoding["input_ids"]), type_ids))
    return examples


def _feed(session: Any, batch: Batch) -> dict[str, Any]:
    """The graph's inputs for a batch, with an empty cache."""
    if batch.media is not None:
        return {"pixel_values": batch.media.cpu().numpy()}
    type_ids = torch.zeros_like(batch.ids) if batch.type_ids is None else batch.type_ids
    given = {"input_ids": batch.ids, "attention_mask": batch.mask.long(), "token_type_ids": type_ids}
    feed = {}
    for entry in session.get_inputs():
        if entry.name in given:
            feed[entry.name] = given[entry.name].cpu().numpy()
        else:
            _, kv_heads, _, d_head = entry.shape
            feed[entry.name] = np.zeros((len(batch.ids), kv_heads, 0, d_head), np.float32)
    return feed
