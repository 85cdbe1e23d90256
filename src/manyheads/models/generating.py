"""Text that a model writes itself."""

from collections.abc import Sequence
from dataclasses import replace

from manyheads.models.batch import Example
from manyheads.models.subject import Subject
from manyheads.progress import track

_LONGEST_TARGET = 48
_BATCH_TOKENS = 4096


def own_targets(subject: Subject, examples: Sequence[Example]) -> list[Example]:
    """Give each example without a target the encoder-decoder's own greedy output as one."""
    ends = subject.model.generation_config.eos_token_id
    ends = set(ends) if isinstance(ends, list) else {ends}
    start = subject.decoder_start_id
    lacking = sorted((example for example in examples if example.targets is None), key=len)
    written: list[list[int]] = []
    for batch in track(subject.batches(lacking, _BATCH_TOKENS), "Writing targets"):
        written += subject.model.generate(
            input_ids=batch.ids,
            attention_mask=batch.mask.long(),
            decoder_start_token_id=start,
            max_new_tokens=min(_LONGEST_TARGET, 2 * batch.ids.shape[1], subject.context - 1),
            min_length=0,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=False,
        )[:, 1:].tolist()
    finished = {}
    for example, row in zip(lacking, written, strict=True):
        row = row[: 2 * len(example)]  # whatever else shared its batch
        targets = row[: next((place + 1 for place, token in enumerate(row) if token in ends), len(row))]
        finished[id(example)] = replace(example, decoder_ids=[start, *targets[:-1]], targets=targets)
    return [finished.get(id(example), example) for example in examples]
