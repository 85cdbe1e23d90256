"""What sentence-transformers does around a transformer: the prompt before it, and the pooling and layers after it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from manyheads.errors import ManyheadsError
from manyheads.loading.errors import explained
from manyheads.loading.source import Source

# Each mode with its switch in older configs, in the order in which those join their results.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    modes: list[str]
    steps: list[Callable[[Tensor], Tensor]]  # the dense layers and the normalisation
    width: int  # of an embedding
    most_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""  # stands before every text
    named_prompts: list[str] = field(default_factory=list)  # such as one for queries and one for documents
    prompt_tokens: int = 0  # the first tokens, if the pooling leaves the prompt out

    def prepared(self, text: str) -> str:
        text = self.prompt + text
        return text.lower() if self.lower_case else text

    def embed(
        self, hidden: Float[Tensor, "batch position d_model"], mask: Bool[Tensor, "batch position"]
    ) -> Float[Tensor, "batch width"]:
        mask = mask & (mask.long().cumsum(1) > self.prompt_tokens)
        embedding = torch.cat([_pooled(mode, hidden, mask) for mode in self.modes], -1)
        for step in self.steps:
            embedding = step(embedding)
        return embedding


@dataclass(frozen=True, eq=False)
class _Dense:
    weights: dict[str, Tensor]
    activation: nn.Module
    residual: bool

    def __call__(self, given: Tensor) -> Tensor:
        weights = {name: tensor.to(given) for name, tensor in self.weights.items()}
        result = self.activation(
            nn.functional.linear(given, weights["linear.weight"], weights.get("linear.bias"))
        )
        if "residual.weight" in weights:
            return result + nn.functional.linear(given, weights["residual.weight"])
        return result + given if self.residual else result


def read_pooling(source: Source, tokenizer: Any, d_model: int) -> Pooling | None:
    """None if the checkpoint is not one of sentence-transformers'."""
    with explained("sentence-transformers files", source):
        listed = _settings(source, "modules.json")
        if not listed:
            return None
        kinds = [module["type"].rpartition(".")[2] for module in listed]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
            raise ManyheadsError(
                f"{source.name} runs the modules {', '.join(kinds)}, and only a Transformer and a Pooling, "
                "followed by Dense and Normalize, are understood"
            )
        settings = _module_settings(source, listed[1]["path"])
        modes = _modes(source, settings)
        width = len(modes) * d_model
        steps: list[Callable[[Tensor], Tensor]] = []
        for kind, module in zip(kinds[2:], listed[2:], strict=True):
            if kind == "Dense":
                dense = _read_dense(source, module["path"])
                width = len(dense.weights["linear.weight"])
                steps.append(dense)
            else:
                steps.append(nn.functional.normalize)

        transformer = _settings(source, "sentence_bert_config.json")
        general = _settings(source, "config_sentence_transformers.json")
        prompts = general.get("prompts") or {}
        prompt = prompts.get(general.get("default_prompt_name")) or ""
        skips_prompt = prompt and tokenizer is not None and not settings.get("include_prompt", True)
        return Pooling(
            modes,
            steps,
            width,
            most_tokens=transformer.get("max_seq_length") or getattr(tokenizer, "model_max_length", None),
            lower_case=bool(transformer.get("do_lower_case")),
            prompt=prompt,
            named_prompts=[text for text in prompts.values() if text and text != prompt],
            prompt_tokens=_prompt_tokens(tokenizer, prompt) if skips_prompt else 0,
        )


def _pooled(mode: str, hidden: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], torch.finfo(hidden.dtype).min).amax(1)
    # Every other mode is a weighted sum of the tokens.
    order = mask.long().cumsum(1)
    if mode == "cls":
        mask = mask & (order == 1)
    if mode == "lasttoken":
        mask = mask & (order == order[:, -1:])
    weights = mask.to(hidden.dtype)
    if mode == "weightedmean":
        weights = weights * torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
    total = weights.sum(1, keepdim=True).clamp(min=1)
    summed = (hidden * weights[..., None]).sum(1)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _modes(source: Source, settings: dict[str, Any]) -> list[str]:
    named = settings.get("pooling_mode") or [mode for mode, switch in _MODES.items() if settings.get(switch)]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not set(modes) <= set(_MODES):
        raise ManyheadsError(f"{source.name} pools by {modes}, and the known ways are {', '.join(_MODES)}")
    return modes


def _read_dense(source: Source, folder: str) -> _Dense:
    settings = _module_settings(source, folder)
    path = source.fetch(f"{folder}/model.safetensors") or source.fetch(f"{folder}/pytorch_model.bin")
    if path is None:
        raise ManyheadsError(f"{source.name} lacks the weights of its dense layer in {folder}")
    # Only torch's own classes are looked up, since importing a name from a file could run any code.
    package, _, name = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or not hasattr(nn, name):
        raise ManyheadsError(
            f"{source.name} has the activation {package}.{name}, which is not one of torch's"
        )
    return _Dense(load_state_dict(str(path)), getattr(nn, name)(), bool(settings.get("use_residual")))


def _prompt_tokens(tokenizer: Any, prompt: str) -> int:
    """With the special tokens before it, and without one after it."""
    ids = tokenizer(prompt)["input_ids"]
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)


def _module_settings(source: Source, folder: str) -> dict[str, Any]:
    settings = _settings(source, f"{folder}/config.json")
    if not settings:
        raise ManyheadsError(f"{source.name} lacks {folder}/config.json, which its modules.json asks for")
    return settings


def _settings(source: Source, name: str) -> Any:
    path = source.fetch(name)
    return json.loads(path.read_bytes()) if path else {}
