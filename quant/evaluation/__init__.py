"""Judges a quantized model against the float one, by the task that its outputs serve."""

from .comparison import Comparison, Evaluation, evaluate
from .metric import Distance, Metric, choose_metric
from .outputs import outputs_of

__all__ = ["Comparison", "Distance", "Evaluation", "Metric", "choose_metric", "evaluate", "outputs_of"]
