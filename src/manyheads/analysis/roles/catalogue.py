from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.statistics import all_statistics

__all__ = ["RESTING", "ROLES", "STATISTICS"]
RESTING, STATISTICS = ("sink", "idle"), all_statistics()
