"""The page's size, and how quickly it answers in Chromium: `python -m benchmarks.page`."""

import argparse
import statistics
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import manyheads
from manyheads.data.prose import built_in_prose
from tests.support.browser import Tab

# Milliseconds from an action to the frame after the panel has drawn its result.
_TIMED = """async (action, step) => {
    const start = performance.now();
    if (action === "hover") {
        const token = document.querySelectorAll(".token")[step + 1];
        token.dispatchEvent(new PointerEvent("pointerover", { bubbles: true }));
    } else {
        document.body.dispatchEvent(new KeyboardEvent("keydown", { key: action, bubbles: true }));
    }
    do await new Promise(requestAnimationFrame);
    while (document.querySelector("#panel[aria-busy=true]"));
    await new Promise((resolve) => setTimeout(resolve));
    return performance.now() - start;
}"""


def timings(page: Path) -> list[float]:
    """To the first drawn panel; then medians for the next head, the next layer and pointing at a token."""
    tab = Tab("chromium", page.parent).open(page.read_text(encoding="utf-8"), "#L0H0")
    results = [tab.js("performance.now()")]
    for action in ("l", "j", "hover"):
        steps = [tab.js(f"({_TIMED})(...arguments)", action, step) for step in range(5)]
        results.append(statistics.median(steps))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512])
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prose = " ".join(record.text for record in built_in_prose())
    ids = tokenizer(prose, add_special_tokens=False, verbose=False)["input_ids"]

    print("| Tokens shown | File | Opening | Next head | Next layer | Pointing at a token |")
    print("| --- | --- | --- | --- | --- | --- |")
    for length in arguments.lengths:
        # The start token makes up the length. What is measured does not change the page's size.
        census = manyheads.inspect(arguments.model, text=tokenizer.decode(ids[: length - 1]), tokens=256)
        with tempfile.TemporaryDirectory() as folder:
            census.save(page := Path(folder, "report.html"))
            cells = [f"{page.stat().st_size / 1e6:.2f} MB", *(f"{ms:.0f} ms" for ms in timings(page))]
        print(f"| {length} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
