"""Build a function vector from GPT-2's heads, and make it name capitals with no example in the prompt.

After a few solved examples, some heads write what the task is into the last token's stream. Their mean outputs,
added up and put into the stream of a bare prompt, make the model do the task there too (Todd et al. 2024).
"""

import torch
from transformers import AutoTokenizer

import manyheads

MODEL, LAYER, HEADS, SHOTS = "openai-community/gpt2", "L6", 10, 5
PAIRS = (
    "France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Russia:Moscow China:Beijing Greece:Athens "
    "Poland:Warsaw Ireland:Dublin Norway:Oslo Cuba:Havana"
)
CAPITALS = dict(pair.split(":") for pair in PAIRS.split())
UNSEEN = ["Germany", "Thailand", "Finland", "Lebanon", "Afghanistan", "Scotland"]

model, tokenizer = manyheads.load(MODEL), AutoTokenizer.from_pretrained(MODEL)
countries = list(CAPITALS)


def batch_of(prompts):  # every word here is one token, so no prompt needs padding
    return tokenizer(prompts, return_tensors="pt").to(model.device)


def with_examples(index):
    solved = [countries[index - back] for back in range(1, SHOTS + 1)]
    return "".join(f" {country}: {CAPITALS[country]}\n" for country in solved) + f" {countries[index]}:"


# What each head writes at the last token, on average, when the prompt shows the task.
with torch.no_grad(), manyheads.capture(model, sites="output") as seen:
    model(**batch_of([with_examples(index) for index in range(len(countries))]), logits_to_keep=1)
means = {node: seen[node].output[:, -1].mean(0) for node in seen if "H" in node}

# The gradient estimates how much each mean would help on bare prompts, for all heads in one pass.
answers = batch_of([f" {capital}" for capital in CAPITALS.values()]).input_ids
with manyheads.capture(model, means, sites="output") as bare:
    logits = model(**batch_of([f"\n {country}:" for country in countries])).logits[:, -1]
logits.log_softmax(-1).gather(1, answers).mean().backward()
gains = {
    head: ((means[head] - each.output[:, -1]) * each.output.grad[:, -1]).sum().item()
    for head, each in bare.items()
}
chosen = sorted(gains, key=gains.get, reverse=True)[:HEADS]
vector = sum(means[head] for head in chosen)
print("The vector's heads:", " ".join(chosen))


def replies():
    prompts = batch_of([f"\n {country}:" for country in UNSEEN])
    written = model.generate(
        **prompts, max_new_tokens=2, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.batch_decode(written[:, prompts.input_ids.shape[1] :])


print("Without it:", replies())
with manyheads.patch(model, {LAYER: lambda stream: stream + vector}, positions=-1):
    print("With it:", replies())
