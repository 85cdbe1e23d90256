"""A checkpoint's tokenizer, or for images and sound its processor."""

from typing import Any

import transformers

from manyheads.errors import ManyheadsError
from manyheads.files.source import Source
from manyheads.models.families import family_name, is_bundled
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel


def load_tokenizer(source: Source | None, hooked: HookedModel, trust_remote_code: bool) -> Any:
    what = "tokenizer" if hooked.medium == Medium.TEXT else "processor"
    if source is None:
        raise ManyheadsError(f"this model came from no checkpoint, so pass its {what} as tokenizer=")
    arguments = {"trust_remote_code": trust_remote_code, **source.arguments}
    config = hooked.model.config
    if is_bundled(config):
        config = transformers.CONFIG_MAPPING[family_name(config.model_type)]()
    with source.reading(what):
        if hooked.medium != Medium.TEXT:
            return transformers.AutoProcessor.from_pretrained(source.location, **arguments)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.location, config=config, **arguments)
    # Given no tokenizer files, transformers builds an empty tokenizer without complaint.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ManyheadsError(f"{source.name} has no tokenizer files; add them with tokenizer.save_pretrained")
    return tokenizer


def require_processor(hooked: HookedModel) -> None:
    lacks_text = hooked.layers[-1].in_decoder and hooked.text_tokenizer is None
    if lacks_text or isinstance(hooked.tokenizer, transformers.PreTrainedTokenizerBase):
        raise ManyheadsError(
            f"{hooked.name} reads {hooked.medium}, so tokenizer= takes its whole processor, as AutoProcessor loads it"
        )
