"""Whether gradient scores rank layers as trials do, with 4-bit weights.

A trial quantizes one unit and runs the model, on the batches that the gradients were taken on.

python -m benchmarks.ranking --data DIR [MODEL ...]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from scipy.stats import spearmanr

import quant
from quant.evaluation import MetricChoice
from quant.execution.batches import Batches
from quant.execution.division import divide
from quant.execution.weight_store import reader_of
from quant.rounding.rounded import QuantizedModel
from quant.rounding.streamed import StreamedModel
from quant.rounding.working_copy import WorkingCopy
from quant.runtime.quantization import PreparedLayer
from quant.runtime.runners import Decoding, Float, Runner, running
from quant.tuning.goals import Goal
from quant.tuning.menus import damages_of
from quant.tuning.scores import Scores
from quant.tuning.search import Tuning, for_scoring
from quant.tuning.sensitivity import Scorer
from quant.tuning.units import Setting, Unit, plan_with

from .protocol import load_task, mean_kl

MODELS = ("resnet18", "distilbert", "distilgpt2")
RECIPE = {"activations": "none", "weights": {"bits": 4}}


def correlations(name: str, data: Path, workspace: Path) -> Iterator[tuple[str, int, float, float]]:
    """For each rounding: how many units there are, their rank correlation, and the scores' sum over the trials'."""
    task = load_task(name, data)
    batches = list(Batches(task.calibration))
    copy = WorkingCopy(task.source.model, reader_of(task.source.model, None), batches[0])
    tuning = Tuning(copy, quant.load_recipe(RECIPE), [Goal("float_macs", 1)])
    widest, menus = tuning.widest, [menu for menu in tuning.menus if menu.extras]
    probed, others = for_scoring(divide(batches, copy.model, copy.takes).fit, widest.totals.macs)
    model, scores = StreamedModel(copy, widest, [], workspace, name), Scores(None, "")
    Scorer(model, menus, MetricChoice("kl", copy.facts), scores).measure(probed, others)
    damages, quantization = damages_of(menus, scores.layers), model.quantization

    def logits(runner: Runner) -> list[torch.Tensor]:
        parameters = (name for name, _ in quantization.model.named_parameters())
        with torch.no_grad(), model.store.loaded(parameters), running(runner):
            outputs = [batch(quantization.model) for batch in {id(batch): batch for batch in probed}.values()]
        return [getattr(output, "logits", output).flatten(0, -2) for output in outputs]

    reference = logits(Float(quantization))
    for rounding in ("nearest", "gptq"):
        settings = {menu.unit: Setting(menu.unit.weight(rounding=rounding), "planned") for menu in menus}
        layers = {name: widest.layers[name] for unit in settings for name in unit.layers}
        plan = plan_with(widest.model_copy(update={"layers": layers}), settings)
        quantized = model.quantized(plan, *model.round([plan], others if rounding == "gptq" else []))
        tried = [mean_kl(reference, logits(OneUnit(quantized, unit))) for unit in settings]
        scored = [damage[setting] for damage, setting in zip(damages, settings.values(), strict=True)]
        yield rounding, len(tried), spearmanr(scored, tried).statistic, sum(scored) / sum(tried)


class OneUnit(Decoding):
    def __init__(self, model: QuantizedModel, unit: Unit) -> None:
        super().__init__(model.quantization, model.weight)
        self._unit = unit

    def weight(self, layer: PreparedLayer, name: str, weight: torch.Tensor) -> torch.Tensor:
        return super().weight(layer, name, weight) if layer.name in self._unit.layers else weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Rounding | Units | Rank correlation | Scores / trials |\n|---|---|---|---|---|")
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as workspace:
            for row in correlations(name, options.data, Path(workspace)):
                print("| {} | {} | {} | {:.2f} | {:.2f} |".format(name, *row), flush=True)


if __name__ == "__main__":
    main()
