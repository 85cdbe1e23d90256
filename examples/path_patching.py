"""Which heads tell GPT-2's name movers where to look? Wang et al. (2022) found L7H3, L7H9, L8H6 and L8H10.

python examples/path_patching.py
"""

import manyheads

TEMPLATES = [
    "When {} and {} went to the store, {} gave a drink to",
    "After {} and {} left, {} sent it to",
    "Then, {} and {} had a long argument at the office. Afterwards {} said to",
]
# The indirect object, the subject, and the name that replaces the subject's second mention in the corrupted prompt.
CASTS = [("Mary", "John", "Paul"), ("Tom", "Anna", "Kate")]

rows = []
for template in TEMPLATES:
    for order, (receiver, subject, other) in zip((1, -1), CASTS, strict=True):
        pair = (receiver, subject)[::order]
        rows.append(
            {
                "prompt": template.format(*pair, subject),
                "corrupt": template.format(*pair, other),
                "answer": f" {receiver}",
                "wrong": f" {subject}",
                "marks": {"IO": receiver, "S1": subject, "S2": [subject, 2]},
            }
        )

traced = manyheads.trace("openai-community/gpt2", prompts=rows, to="L9H9.q,L9H6.q,L10H0.q", patching=False)
strongest = traced.to_frame().nlargest(5, "path_effect")
print(strongest[["path_effect", "path_error"]])
