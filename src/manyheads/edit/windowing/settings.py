"""The settings of the search for windows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WindowSettings:
    """They are recorded with the edit, and unfinished work is resumed only under the same ones."""

    # The lengths to choose from, as shares of the context. Each one that a layer uses costs it an attention call.
    ladder: tuple[float, ...] = (1 / 64, 1 / 16, 1 / 4)

    # One document is measured for each `context` tokens of calibration text, within these limits.
    documents: int = 8  # at least, where --tokens is left open
    fewest_documents: int = 4
    most_documents: int = 32
    # The cache shrinks to its target over this share of the documents. The others are measured at the target.
    shrinking_share: float = 0.6

    # The user's text is read in passages of at most this length, and a longer document joins several.
    longest_passage: int = 2048
    # Where the user's text cannot fill a document, the model writes this much, in pieces of this length.
    sampled_tokens: int = 8192
    sampled_length: int = 512

    # A document is scored on one piece of text at its end and on the questions, which are read in such pieces too.
    piece_tokens: int = 256
    needles: int = 24
    quotes: int = 4
    # Effects are summed over runs of this many tokens, since neighbouring predictions depend on each other.
    run_length: int = 8

    # The loss is the divergence on text, in nats a token, plus these multiples of the nats of a mean answer.
    needle_weight: float = 0.07
    quote_weight: float = 0.07
    # How far to trust that the effects of different heads on text add up or cancel. Few samples estimate that.
    interaction: float = 0.2
    # The cost of any change in an answer's log-odds, squared. It keeps the search from chasing lucky gains.
    caution: float = 0.05

    # After reaching the budget, the search gives back these shares of the cache and takes them away again.
    exchanges: tuple[float, ...] = (0.08, 0.04, 0.02)

    # For --max-drop: the share that the measurements head for, and the step between the shares that are tried.
    open_target: float = 0.25
    share_step: float = 1 / 32
