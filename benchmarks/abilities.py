"""The time that an edit's default abilities take: `python -m benchmarks.abilities [MODEL]`."""

import argparse
import time

from benchmarks.judging import CORPORA
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.evaluation.abilities.items import FULL_REPORT_TOKENS, ReportSize, make_items
from manyheads.evaluation.abilities.scores import score_abilities
from manyheads.evaluation.profile import profile
from manyheads.evaluation.quality import Quality
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.report.profiles import profile_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with open_model(parser.parse_args().model, None, LoadOptions()) as hooked:
        text = read_corpus(hooked, DataOptions(CORPORA / "wikitext2/valid.txt"), tokens=2048, context=256)
        start = time.perf_counter()
        items = make_items(hooked, text.examples, ReportSize(FULL_REPORT_TOKENS, text.context, 0))
        scores = score_abilities(hooked, items)
        seconds = time.perf_counter() - start
        for title, figure in profile_rows([vars(profile(hooked, Quality(), scores))]):
            print(f"{title}: {figure}")
    print(f"{seconds:.1f} s once, and {2 * seconds:.1f} s before and after an edit")


if __name__ == "__main__":
    main()
