"""The layer against its rivals, decoding and prefilling: `python -m benchmarks.attention`."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import DynamicCache, LlamaConfig
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaRotaryEmbedding,
    apply_rotary_pos_emb,
)

from manyheads.nn import KVCache, MultiHeadAttention

HEADS, KV_HEADS, ROPE_BASE = 32, (32, 8, 1), 10_000.0
Contenders = dict[str, Callable[[], Tensor]]


class Rivals:
    """Three implementations over the same weight tensors."""

    def __init__(self, d_model: int, kv_heads: int) -> None:
        self.ours = MultiHeadAttention(d_model, HEADS, kv_heads, causal=True, rope_base=ROPE_BASE).eval()
        self.config = LlamaConfig(
            hidden_size=d_model,
            num_attention_heads=HEADS,
            num_key_value_heads=kv_heads,
            num_hidden_layers=1,
            rope_parameters={"rope_type": "default", "rope_theta": ROPE_BASE},
            attn_implementation="sdpa",
        )
        with torch.device("meta"):
            self.llama = LlamaAttention(self.config, 0).eval()
        self.llama.load_state_dict(self.ours.state_dict(), assign=True)

    def angles(self, x: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """A model computes these once for all its layers, so the rivals get them for free."""
        return LlamaRotaryEmbedding(self.config)(x, torch.arange(start, start + x.shape[1])[None])

    def plain(self, x: Tensor, angles: tuple[Tensor, Tensor], room: Tensor, start: int) -> Tensor:
        """SDPA with `enable_gqa`, on a preallocated cache."""
        layer, end = self.ours, start + x.shape[1]
        projections = layer.q_proj, layer.k_proj, layer.v_proj
        q, k, v = (each(x).unflatten(-1, (-1, layer.d_head)).transpose(1, 2) for each in projections)
        q, k = apply_rotary_pos_emb(q, k, *angles)
        room[0, :, :, start:end], room[1, :, :, start:end] = k, v
        z = scaled_dot_product_attention(q, *room[:, :, :, :end], is_causal=start == 0, enable_gqa=True)
        return layer.o_proj(z.transpose(1, 2).flatten(2))

    def decoding(self, cached: int) -> Contenders:
        x = torch.randn(1, 1, self.ours.d_model)
        angles = self.angles(x, cached)
        room = torch.randn(2, 1, self.ours.n_kv_heads, cached + 1, self.ours.d_head)
        cache, default_cache = KVCache(cached + 1), DynamicCache()
        cache.append(*room[:, :, :, :cached])
        default_cache.update(*room[:, :, :, :cached], 0)
        everything = [*self.ours.parameters(), room.clone()]

        def ours() -> Tensor:
            cache.truncate(cached)
            return self.ours(x, cache=cache)

        def llama() -> Tensor:
            if default_cache.get_seq_length() > cached:
                default_cache.crop(-1)
            return self.llama(x, angles, None, default_cache)[0]

        return {
            "ours": ours,
            "llama": llama,
            "plain": lambda: self.plain(x, angles, room, cached),
            "read": lambda: sum(tensor.sum() for tensor in everything),
        }

    def prefilling(self, tokens: int) -> Contenders:
        x = torch.randn(1, tokens, self.ours.d_model)
        angles, cache = self.angles(x, 0), KVCache(tokens)
        room = torch.empty(2, 1, self.ours.n_kv_heads, tokens, self.ours.d_head)

        def ours() -> Tensor:
            cache.truncate(0)
            return self.ours(x, cache=cache)

        return {"ours": ours, "plain": lambda: self.plain(x, angles, room, 0)}


def race(contenders: Contenders, rounds: int) -> dict[str, float]:
    """Median milliseconds. Contenders take turns, in alternating order, so that drift hits them all alike."""
    outputs = {name: run() for name, run in contenders.items()}
    for name in outputs.keys() - {"read"}:
        torch.testing.assert_close(outputs[name], outputs["ours"], atol=1e-4, rtol=1e-3)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in reversed(contenders) if turn % 2 else contenders:
            start = time.perf_counter()
            contenders[name]()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(taken) for name, taken in times.items()}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d-model", type=int, default=4096)
    parser.add_argument("--cached", type=int, default=8192)
    parser.add_argument("--prefill", type=int, default=1024)
    parser.add_argument("--decode-rounds", type=int, default=31)
    parser.add_argument("--prefill-rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    decode = [
        "| KV heads | manyheads | `LlamaAttention` | `enable_gqa` | One read of weights and cache |",
        "| --- " * 5 + "|",
    ]
    prefill = ["| KV heads | manyheads | Plain SDPA | Difference |", "| --- " * 4 + "|"]
    for kv_heads in KV_HEADS:
        rivals = Rivals(arguments.d_model, kv_heads)
        ms = race(rivals.decoding(arguments.cached), arguments.decode_rounds)
        others = " | ".join(
            f"{ms[name]:.1f} ms ({ms[name] / ms['ours']:.2f}x)" for name in ("llama", "plain")
        )
        decode.append(f"| {kv_heads} | {ms['ours']:.1f} ms | {others} | {ms['read']:.1f} ms |")
        ms = race(rivals.prefilling(arguments.prefill), arguments.prefill_rounds)
        prefill.append(
            f"| {kv_heads} | {ms['ours']:.0f} ms | {ms['plain']:.0f} ms | {ms['ours'] / ms['plain'] - 1:+.1%} |"
        )
    print(f"d_model {arguments.d_model}, {HEADS} heads, float32, {torch.get_num_threads()} threads\n")
    print(f"One decode step after {arguments.cached:,} tokens:\n", *decode, sep="\n")
    print(f"\nPrefill of {arguments.prefill:,} tokens:\n", *prefill, sep="\n")


if __name__ == "__main__":
    main()
