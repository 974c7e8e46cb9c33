"""Judges a quantized model against the float one, by the task that its outputs serve."""

from .comparison import Comparison
from .evaluation import Evaluation
from .metric import Distance, Metric, MetricChoice, choose_metric
from .outputs import outputs_of

__all__ = ["Comparison", "Distance", "Evaluation", "Metric", "MetricChoice", "choose_metric", "outputs_of"]
