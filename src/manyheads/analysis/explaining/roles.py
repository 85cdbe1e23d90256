"""The roles to show beside each head, found as `inspect` finds them."""

from contextlib import suppress

from manyheads.analysis.census import probe_roles
from manyheads.analysis.inspection import Measurements
from manyheads.analysis.roles.evidence import RoleContext, UnmeasurableError
from manyheads.analysis.roles.retrieval import retrieval_role
from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.data.tokenizing import Tokenizing

# The built-in prose in which values are hidden for retrieval, as much of it as `inspect` takes.
_TOKENS = 2048
_CONTEXT = 128


def measure_roles(tokenizing: Tokenizing) -> dict[str, list[str]]:
    """Each head's roles, of those that need no importance: all that are measured on probes, and retrieval."""
    findings = probe_roles(tokenizing, seed=0)
    corpus = read_corpus(tokenizing.hooked, DataOptions(), tokens=_TOKENS, context=_CONTEXT)
    with suppress(UnmeasurableError):
        findings |= retrieval_role(RoleContext(tokenizing, 0, corpus.examples), with_far_past=False)
    return {str(head): Measurements(findings).roles_of(head) for head in tokenizing.hooked.heads}
