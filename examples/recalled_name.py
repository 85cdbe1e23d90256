"""Where does a chat model get a name from that it was told earlier, and which heads carry it?

It writes `why.html`, on which each word of the answer can be followed down the layers.
"""

import manyheads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {
        "role": "user",
        "content": "My neighbour is called Miranda, and she keeps bees in a small town by the sea.",
    },
    {"role": "assistant", "content": "That sounds lovely. How can I help you today?"},
    {"role": "user", "content": "What is my neighbour called?"},
]

explained = manyheads.explain(MODEL, messages=CHAT, generate=8)
print("The answer:", "".join(word.token for word in explained.answer))

name = next(word for word in explained.answer if "Miranda" in word.token)
effects = name.by_source()
source = effects.index(max(effects))
print(
    f"The largest source of {name.token!r} is {explained.tokens[source]!r} at {source}, with {effects[source]:+.2f}."
)
for part in [part for part in name.parts if part.source == source][:3]:
    print(f"  {part.node} carried {part.effect:+.2f}: {', '.join(explained.roles[part.node]) or 'no role'}")
explained.save("why.html")
