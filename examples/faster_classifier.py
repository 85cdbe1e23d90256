"""Make a sentiment classifier faster for at most one point of accuracy.

    python examples/faster_classifier.py reviews.csv other-reviews.csv

Each file has a column of text and one of labels, as a spreadsheet saves them. The second is only for the check.
"""

import sys
from pathlib import Path

import manyheads

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
fitting, checking = map(Path, sys.argv[1:])

small = manyheads.prune(MODEL, max_drop="1%", fit="quick", data=fitting)
small.save("classifier-pruned", overwrite=True)

# The first file has helped to choose how many heads go, so the verdict comes from the second.
for each in manyheads.compare(MODEL, "classifier-pruned", data=checking, context=128).models:
    print(
        f"{each.heads} heads: accuracy {each.accuracy:.1%}, {each.prefill_tokens_per_second:,.0f} tokens a second"
    )
