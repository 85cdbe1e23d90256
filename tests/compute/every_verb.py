"""Rank and edit tiny models in the working folder; run alone, and under `accelerate launch`."""

import json
import sys
from pathlib import Path

import torch

import manyheads
from manyheads.cli.app import main
from manyheads.launch import is_main_process

out = Path(sys.argv[1])
text = {"data": Path("text.txt"), "tokens": 1536, "context": 32, "device": "cpu"}
rows = []  # of each batch that this process runs
torch.nn.modules.module.register_module_forward_pre_hook(
    lambda module, inputs: rows.append(len(inputs[0])) if isinstance(module, torch.nn.Embedding) else None
)

results = {
    method: {head.id: head.importance for head in manyheads.rank("llama", method=method, **text).heads}
    for method in ("fisher", "ablation", "michel", "lrp")
}
# So little text that one process has no batch at all.
results["scant"] = {
    head.id: head.importance for head in manyheads.rank("llama", **text | {"tokens": 32}).heads
}
manyheads.prune("bert", remove=0.5, resume=out / "work", **text).save(out / "pruned")
shared = manyheads.share("llama", kv_heads=1, **text)
shared.save(out / "shared")
manyheads.heal(shared.model, teacher="llama", steps=6, **text).save(out / "healed")
if is_main_process():
    (out / "results.json").write_text(json.dumps({"scores": results, "rows": sum(rows)}))

sys.argv[1:] = ["window", "llama", "--cache=70%", "--tokens=128", "--context=64", "--device=cpu", "--json"]
sys.argv += ["-o", str(out / "command")]
main()
