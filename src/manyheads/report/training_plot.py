from manyheads.report.plots.training import shape_name, training_plot

__all__ = ["shape_name", "training_plot"]
