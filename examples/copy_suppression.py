"""GPT-2's L10H7 pushes down the token that it attends to (McDougall et al. 2023), shown from its weights and on a text.

python examples/copy_suppression.py
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import manyheads

MODEL = "openai-community/gpt2"
HEAD = "L10H7"
PROMPT = "All's fair in love and"

model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)

# From the weights alone.
head = manyheads.circuits(model, tokenizer=tokenizer, head=HEAD, tokens=64)[HEAD]
print(
    f"The attended word is among the ten that {HEAD} lowers most for {head.suppresses_attended:.0%} of words."
)
print("Attended → lowered most:", ", ".join(f"{seen} → {lowered}" for seen, lowered in head.suppresses))

# On the prompt: what the head's output at the last token adds to each logit.
with torch.no_grad():
    with manyheads.capture(model, [HEAD], sites=["output"]) as seen:
        model(**tokenizer(PROMPT, return_tensors="pt"))
    output = seen[HEAD].output[0, -1]
    direct = model.lm_head((output - output.mean()) * model.transformer.ln_f.weight)
lowered = [tokenizer.decode(token) for token in direct.argsort()[:3]]
print(f"After {PROMPT!r} it lowers {lowered} most.")

# And through all later layers: the probabilities that rise when the head is taken away.
found = manyheads.examples(model, tokenizer=tokenizer, head=HEAD, data=[f"{PROMPT} war"])
place = next(example for example in found.examples if example.query == " and")
print(f"It looks at {place.key!r} with {place.attention:.0%} of its attention.")
print(f"It suppresses {place.suppresses} and promotes {place.promotes}.")
