"""`manyheads.window`."""

from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import DataOptions
from manyheads.edit.budget import Budget
from manyheads.edit.lock import claimed
from manyheads.edit.session import DEFAULT_TOKENS, EditSession
from manyheads.edit.windowing.allocation import allocate
from manyheads.edit.windowing.documents import calibration_documents
from manyheads.edit.windowing.options import Choice, Options, install
from manyheads.edit.windowing.request import (
    describe_windows,
    require_decoder,
    window_context,
    windows_by_head,
)
from manyheads.edit.windowing.search import gather_effects, smallest_acceptable
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.edit.working_copy import working_copy
from manyheads.edit.workload import window_workload
from manyheads.errors import ManyheadsError
from manyheads.evaluation.estimate import announce_estimate
from manyheads.files.text.records import Columns
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource
from manyheads.units import parse_count, parse_share


def window(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    cache: float | str | None = None,
    max_drop: float | str | None = None,
    context: int | str | None = None,
    data: Any = None,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    tokens: int | str | None = None,
    inplace: bool = False,
    resume: str | PathLike[str] | None = None,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Edited:
    """Give each KV head only the cache that it needs: the whole context, or the first tokens and a recent window.

    It keeps the share `cache` of the cache that the model holds after `context` tokens, or else as little as it can
    while perplexity rises by at most `max_drop` and no ability collapses. No weight changes.
    """
    if (cache is None) == (max_drop is None):
        raise ManyheadsError("give exactly one of --cache and --max-drop")
    share = None if cache is None else parse_share(cache, "--cache")
    limit = None if max_drop is None else parse_share(max_drop, "--max-drop")
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    load_options = LoadOptions(device, dtype, trust_remote_code, revision)
    settings = WindowSettings()

    with (
        claimed(resume),
        working_copy(model, tokenizer, load_options, "window", inplace=inplace, needs_text=True) as working,
    ):
        hooked = working.hooked
        require_decoder(hooked)
        length = window_context(hooked, context)
        options = Options.of(hooked.live_layers, length, settings.ladder)
        options.require_reachable(share, length)
        text_tokens = parse_count(tokens or max(DEFAULT_TOKENS, settings.documents * length), "--tokens")

        request: dict[str, Any] = {"cache": share} if share else {"max_drop": limit}
        request |= {"context": length, "seed": seed}
        data_options = replace(data_options, context=min(length, settings.longest_passage))
        session = EditSession(working, "window", request, data_options, seed, resume)
        corpus = session.read_text(required=True, tokens=text_tokens)
        workload = window_workload(hooked, text_tokens)
        announce_estimate(hooked, workload, length, "lower --tokens or --context", editing=True)
        before = session.measure_before(long_context=length)
        budget = Budget(session, before, limit) if limit else None

        # Measure what each window would cost each KV head, on text with things to recall in it.
        journal = session.open_journal(settings, text_tokens)
        documents = calibration_documents(
            hooked, corpus, tokens=text_tokens, context=length, seed=seed, settings=settings, journal=journal
        )
        effects = gather_effects(hooked, documents, options, share or settings.open_target, settings, journal)

        # Spend the cache where it matters most.
        if budget:
            choice = smallest_acceptable(partial(_is_within, budget, options), effects, options, settings)
            session.notes += budget.notes()
        else:
            assert share is not None
            choice = allocate(effects, options, share, settings)
        install(options.chosen(choice))

        session.notes.append(describe_windows(options, choice, length))
        after = session.measure_after()
        return Edited._of(session, before, after, windows=windows_by_head(options, choice), context=length)


def _is_within(budget: Budget, options: Options, choice: Choice) -> bool:
    install(options.chosen(choice))
    return budget.is_kept()
