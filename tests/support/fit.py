"""Settings for a fit of a few steps. `prune` and `share` take them as `fit=`."""

import itertools

from manyheads.edit.fit import distillation
from manyheads.edit.settings import FitSettings

SMALL_FIT = FitSettings(layer_steps=6, gate_steps=60)


def slow_clock(monkeypatch):
    """Every step seems to take an hour, so a fit saves its state after each one."""
    hours = itertools.count(step=3600)
    monkeypatch.setattr(distillation, "monotonic", lambda: next(hours))
