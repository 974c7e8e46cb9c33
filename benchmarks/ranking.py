"""Whether gradient scores rank layers as trials do, with 4-bit weights.

A trial quantizes one unit and runs the model, on the batches that the gradients were taken on.

python -m benchmarks.ranking --data DIR [MODEL ...]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from scipy.stats import spearmanr

import quant
from quant.execution.batches import Batches
from quant.execution.division import divide
from quant.rounding.streamed import StreamedModel
from quant.runtime.runners import Decoding, Float, running
from quant.tuning.goals import Goal
from quant.tuning.menus import damages_of
from quant.tuning.scores import Scores
from quant.tuning.search import Tuning, for_scoring
from quant.tuning.sensitivity import Scorer
from quant.tuning.units import Setting, plan_with

from .protocol import load_task, mean_kl

MODELS = ("resnet18", "distilbert", "distilgpt2")
RECIPE = {"activations": "none", "weights": {"bits": 4}}


def correlations(name: str, data: Path) -> Iterator[tuple[str, int, float, float]]:
    """For each rounding: how many units there are, their rank correlation, and the scores' sum over the trials'."""
    task = load_task(name, data)
    batches = list(Batches(task.calibration))
    _, widest, menus = Tuning(task.source, quant.load_recipe(RECIPE), Goal("float_macs", 1)).menus(batches[0])
    menus = [menu for menu in menus if menu.extras]
    probed, others = for_scoring(divide(batches).fit, widest.totals.macs)
    model, scores = StreamedModel(task.source.model, widest, batches[0], []), Scores(None, "")
    Scorer(model, menus, "kl", scores).measure(probed, others)
    damages, quantization = damages_of(menus, scores.layers), model.quantization

    def logits(runner: Float | Decoding) -> list[torch.Tensor]:
        parameters = (name for name, _ in quantization.model.named_parameters())
        with torch.no_grad(), model.store.loaded(parameters), running(runner):
            outputs = [batch(quantization.model) for batch in {id(batch): batch for batch in probed}.values()]
        return [getattr(output, "logits", output).flatten(0, -2) for output in outputs]

    reference = logits(Float(quantization))
    for rounding in ("nearest", "gptq"):
        settings = {menu.unit: Setting(menu.unit.weight(rounding=rounding), "planned") for menu in menus}
        layers = {name: widest.layers[name] for unit in settings for name in unit.layers}
        quantization.configure(plan_with(widest.model_copy(update={"layers": layers}), settings))
        with model.spool(None) as spool:
            model.quantize(others if rounding == "gptq" else [], spool)
            tried = []
            for unit in settings:
                own = (each for name in unit.layers for each in quantization.layers[name].weights.values())
                tried.append(mean_kl(reference, logits(Decoding(quantization, {q: spool.get(q) for q in own}.get))))
        scored = [damage[setting] for damage, setting in zip(damages, settings.values(), strict=True)]
        yield rounding, len(tried), spearmanr(scored, tried).statistic, sum(scored) / sum(tried)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Rounding | Units | Rank correlation | Scores / trials |\n|---|---|---|---|---|")
    for name in options.models or MODELS:
        for row in correlations(name, options.data):
            print("| {} | {} | {} | {:.2f} | {:.2f} |".format(name, *row), flush=True)


if __name__ == "__main__":
    main()
