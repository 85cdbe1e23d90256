"""How the model generates, in llama.cpp's terms: where it stops, and how it samples."""

from collections.abc import Mapping
from typing import Any

import gguf
from gguf import Keys

from manyheads.models.generation import stop_ids
from manyheads.models.model import HookedModel
from manyheads.runtimes.llama_cpp.chat import end_of_turn

_END_OF_MESSAGE = "<|eom_id|>"
# llama.cpp stops at these whatever the file says.
_KNOWN_STOPS = (
    *(_END_OF_MESSAGE, "<|eot_id|>", "<|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"),
)
# What `generate` samples with where the config is silent. llama.cpp has other defaults.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# transformers applies the temperature before it cuts off unlikely tokens, and llama.cpp by default after.
_SAMPLERS = "penalties;dry;temperature;top_n_sigma;top_k;top_p;min_p;typ_p;xtc"
# Settings that change what is written and have no key in the format, with the values at which they do nothing.
_NO_KEY = {
    **dict.fromkeys(["typical_p", "num_beams", "guidance_scale"], 1),
    **dict.fromkeys(
        ["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"], 0
    ),
    **dict.fromkeys(["stop_strings", "bad_words_ids", "sequence_bias", "top_h", "watermarking_config"]),
    **dict.fromkeys(
        ["suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"]
    ),
}


def stop_tokens(hooked: HookedModel) -> list[int]:
    """The end of the text first, then the end of a turn in a chat, then the others of the model's configs."""
    tokens = [hooked.tokenizer.eos_token_id, end_of_turn(hooked.tokenizer), *stop_ids(hooked)]
    return [token for token in dict.fromkeys(tokens) if token is not None and token < hooked.vocabulary_size]


def add_stop_tokens(writer: gguf.GGUFWriter, hooked: HookedModel) -> list[str]:
    """Returns a warning that names any for which the format has no room."""
    tokenizer = hooked.tokenizer
    stops = stop_tokens(hooked)
    if not stops:
        return []
    texts = {token: tokenizer.convert_ids_to_tokens(token) for token in stops}
    turn = end_of_turn(tokenizer)
    turn = turn if turn in stops else stops[0]
    writer.add_eos_token_id(stops[0])
    writer.add_eot_token_id(turn)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # Ollama reads this list, and llama.cpp does not

    # llama.cpp also stops at three markers of fill-in-the-middle. The last two have a job in a model that fills in.
    keys = [Keys.Tokenizer.EOM_ID, Keys.Tokenizer.FIM_PAD_ID]
    if not any("fim" in token.lower() for token in tokenizer.get_added_vocab()):
        keys += [Keys.Tokenizer.FIM_REP_ID, Keys.Tokenizer.FIM_SEP_ID]
    others = [token for token in stops[1:] if token != turn]
    unknown = [token for token in others if texts[token] not in _KNOWN_STOPS]
    # One that it knows needs no key, and gets only the first, if that is free.
    keyed = unknown or sorted(others, key=lambda token: texts[token] != _END_OF_MESSAGE)[:1]
    for key, token in zip(keys, keyed, strict=False):
        writer.add_uint32(key, token)
    if lost := [f"{texts[token]!r} ({token})" for token in unknown[len(keys) :]]:
        return [
            f"GGUF has no room for the stop tokens {', '.join(lost)}, so llama.cpp will write on after them. Pass "
            "them as `stop` in each request, and start llama-server with --special."
        ]
    return []


def sampling_settings(generation: Any) -> dict[str, float]:
    """What a generation config asks for. One that says nothing of sampling leaves that to the runtime."""
    given = {name: value for name in _SAMPLING if (value := getattr(generation, name)) is not None}
    settings: dict[str, float] = {}
    if generation.do_sample is False:
        settings = {"temperature": 0.0}
    elif generation.do_sample or given:
        settings = _SAMPLING | given
    if settings or generation.repetition_penalty:
        settings["repetition_penalty"] = generation.repetition_penalty or 1.0
    return settings


def add_sampling(writer: gguf.GGUFWriter, generation: Any, context: int) -> list[str]:
    """Returns a warning that names any settings that the format cannot hold."""
    adders: Mapping[str, Any] = {
        "temperature": writer.add_sampling_temp,
        "top_k": writer.add_sampling_top_k,
        "top_p": writer.add_sampling_top_p,
        "min_p": writer.add_sampling_min_p,
        "repetition_penalty": writer.add_sampling_penalty_repeat,
    }
    settings = sampling_settings(generation)
    for name, value in settings.items():
        adders[name](value)
    if "top_k" in settings:
        writer.add_sampling_sequence(_SAMPLERS)
    if settings.get("repetition_penalty", 1) != 1:
        writer.add_sampling_penalty_last_n(context)  # transformers looks at all tokens, and llama.cpp at 64
    if lost := [name for name, idle in _NO_KEY.items() if (getattr(generation, name, None) or idle) != idle]:
        return [
            f"GGUF cannot hold {', '.join(lost)} of the generation config, so llama.cpp generates without."
        ]
    return []
