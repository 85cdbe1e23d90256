from manyheads.analysis.inspection import Inspection, LayerOutline

__all__ = ["Inspection", "LayerOutline"]
