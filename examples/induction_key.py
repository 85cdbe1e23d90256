"""Why does GPT-2's induction head L5H5 look at the surname when a first name comes again?

Because a previous-token head has written "I follow Anna" into the surname's stream, from which L5H5 makes its key.
"""

import manyheads

TEXT = "Yesterday I met Anna Novak at the station. Later that day, Anna"

explained = manyheads.explain("openai-community/gpt2", TEXT, head="L5H5")
tokens = explained.tokens
query, key = tokens[explained.query], tokens[explained.key]
print(f"L5H5 gives {explained.attention:.0%} of its attention at {query!r} to {key!r}.")

heads = [part for part in explained.key_parts if "H" in part.node]
print(
    "The heads that wrote most of its key:",
    ", ".join(f"{part.node} {part.effect:+.2f}" for part in heads[:3]),
)

# One step down: where did the first of them look, when it wrote that key?
writer = explained.why(heads[0].node, query=explained.key)
print(
    f"{writer.head} gave {writer.attention:.0%} to {tokens[writer.key]!r}, at an offset of {writer.key - writer.query}."
)
