"""Every ability, in the order of the report. The command line, JSON, notebook table and model card all read this."""

from manyheads.evaluation.abilities import facts, long_perplexity, long_tasks, needles, quoting
from manyheads.evaluation.abilities.ability import Ability

ABILITIES: tuple[Ability, ...] = (
    long_perplexity.LONG_PERPLEXITY,
    needles.SHORT_NEEDLES,
    needles.NEEDLES,
    quoting.SHORT_QUOTING,
    quoting.QUOTING,
    *long_tasks.LONG_TASKS,
    facts.FACTS,
)
