"""How well do circuits of each size stand for GPT-2 on indirect objects? CMD says it in one number, and 0 is the best.

python examples/circuit_quality.py
"""

from random import Random

import manyheads

TEMPLATES = [
    "When {} and {} went to the store, {} gave a drink to",
    "After {} and {} left, {} sent a letter to",
    "While {} and {} were at work, {} handed it to",
    "Then, {} and {} had a long argument. Afterwards {} said to",
]
NAMES = ["Mary", "John", "Anna", "Tom", "Laura", "Peter", "Sarah", "James", "Kate", "David"]

rng = Random(0)
rows = []
for template in TEMPLATES * 8:
    receiver, subject, other = rng.sample(NAMES, 3)
    pair = rng.sample([receiver, subject], 2)
    prompt, corrupt = template.format(*pair, subject), template.format(*pair, other)
    rows.append({"prompt": prompt, "corrupt": corrupt, "answer": f" {receiver}", "wrong": f" {subject}"})

# The curve needs no refined circuit and no patch effects, so both are left out.
traced = manyheads.trace("openai-community/gpt2", prompts=rows, keep_edges=0, patching=False)
print(traced.to_frame("curve"))
print(f"CMD {traced.circuit.cmd:.3f}, on {len(traced.circuit.measured_on)} prompts that chose no edge")
