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
from manyheads.nn.kernels import attend_fused
from manyheads.nn.masks import AttentionMask

HEADS = 32
ROPE_BASE = 10_000.0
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

    def plain(self, x: Tensor, angles: tuple[Tensor, Tensor], buffer: Tensor, start: int) -> Tensor:
        """SDPA with `enable_gqa`, on a preallocated cache."""
        layer, end = self.ours, start + x.shape[1]
        projections = layer.q_proj, layer.k_proj, layer.v_proj
        q, k, v = (project(x).unflatten(-1, (-1, layer.d_head)).transpose(1, 2) for project in projections)
        q, k = apply_rotary_pos_emb(q, k, *angles)
        buffer[0, :, :, start:end], buffer[1, :, :, start:end] = k, v
        z = scaled_dot_product_attention(q, *buffer[:, :, :, :end], is_causal=start == 0, enable_gqa=True)
        return layer.o_proj(z.transpose(1, 2).flatten(2))

    def decoding(self, cached: int) -> Contenders:
        x = torch.randn(1, 1, self.ours.d_model)
        angles = self.angles(x, cached)
        buffer = torch.randn(2, 1, self.ours.n_kv_heads, cached + 1, self.ours.d_head)
        cache, default_cache = KVCache(cached + 1), DynamicCache()
        cache.append(*buffer[:, :, :, :cached])
        default_cache.update(*buffer[:, :, :, :cached], 0)
        # Copies, so that no contender finds the cache freshly read by another.
        read_copy, attended_copy, stepped_copy = buffer.clone(), buffer.clone(), buffer.clone()
        q = torch.randn(1, HEADS, 1, self.ours.d_head)
        causal = AttentionMask(True, None, None, None)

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
            "plain": lambda: self.plain(x, angles, buffer, cached),
            "read all": lambda: sum(tensor.sum() for tensor in [*self.ours.parameters(), stepped_copy]),
            "attend": lambda: attend_fused(q, *attended_copy, causal, 0.0),
            "read cache": read_copy.sum,
        }

    def prefilling(self, tokens: int) -> Contenders:
        x = torch.randn(1, tokens, self.ours.d_model)
        angles, cache = self.angles(x, 0), KVCache(tokens)
        buffer = torch.empty(2, 1, self.ours.n_kv_heads, tokens, self.ours.d_head)

        def ours() -> Tensor:
            cache.truncate(0)
            return self.ours(x, cache=cache)

        return {"ours": ours, "plain": lambda: self.plain(x, angles, buffer, 0)}


def race(contenders: Contenders, rounds: int, clock: Callable[[], float]) -> dict[str, float]:
    """Median milliseconds. Contenders take turns, in alternating order, so that drift hits them all alike."""
    outputs = {name: run() for name, run in contenders.items()}
    for name in outputs.keys() & {"llama", "plain"}:
        torch.testing.assert_close(outputs[name], outputs["ours"], atol=1e-4, rtol=1e-3)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in reversed(contenders) if turn % 2 else contenders:
            start = clock()
            contenders[name]()
            times[name].append(1000 * (clock() - start))
    return {name: statistics.median(taken) for name, taken in times.items()}


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d-model", type=int, default=4096)
    parser.add_argument("--kv-heads", type=int, nargs="+", default=[32, 8, 1])
    parser.add_argument("--cached", type=int, default=8192)
    parser.add_argument("--prefill", type=int, default=1024)
    parser.add_argument("--decode-rounds", type=int, default=31)
    parser.add_argument("--prefill-rounds", type=int, default=5, help="0 leaves prefill out")
    parser.add_argument("--cpu-time", action="store_true", help="one thread, timed by the CPU's clock")
    arguments = parser.parse_args()
    clock = time.perf_counter
    if arguments.cpu_time:
        clock = time.process_time
        torch.set_num_threads(1)
    torch.manual_seed(0)

    steps, reads, prefills = [], [], []
    for kv_heads in arguments.kv_heads:
        rivals = Rivals(arguments.d_model, kv_heads)
        ms = race(rivals.decoding(arguments.cached), arguments.decode_rounds, clock)
        steps.append([str(kv_heads), *(f"{ms[name]:.1f}" for name in ("ours", "llama", "plain"))])
        ratios = ms["attend"] / ms["read cache"], ms["ours"] / ms["read all"]
        reads.append([str(kv_heads), *(f"{ratio:.2f}" for ratio in ratios)])
        if arguments.prefill_rounds:
            ms = race(rivals.prefilling(arguments.prefill), arguments.prefill_rounds, clock)
            prefills.append([str(kv_heads), f"{ms['ours']:.0f}", f"{ms['plain']:.0f}"])

    print(f"d_model {arguments.d_model}, {HEADS} heads, float32, {torch.get_num_threads()} threads")
    print_table(
        f"One decode step after {arguments.cached:,} tokens, in milliseconds:",
        ["KV heads", "manyheads", "`LlamaAttention`", "`enable_gqa`"],
        steps,
    )
    print_table(
        "The same step, as a multiple of the time that reading its memory once takes:",
        ["KV heads", "Attention, against the cache", "Whole step, against cache and weights"],
        reads,
    )
    if prefills:
        title = f"Prefill of {arguments.prefill:,} tokens, in milliseconds:"
        print_table(title, ["KV heads", "manyheads", "Plain SDPA"], prefills)


if __name__ == "__main__":
    main()
