"""Whether gradient scores rank layers as trials do. A trial quantizes one unit and runs the model on other data.

python -m benchmarks.ranking --data DIR [MODEL ...]
"""

import argparse
from pathlib import Path

import torch
from scipy.stats import spearmanr

import quant
from quant.calibration.streamed import StreamedModel
from quant.execution.running import Batches
from quant.planning.sharing import sharing_groups
from quant.runtime.runners import Float, Reading, running

from .protocol import load_task, mean_kl

TRIAL_BATCHES = {"resnet18": 16, "distilbert": 32, "distilgpt2": 2}
RECIPE = {"skip": [], "activations": "none", "weights": {"bits": 4, "rounding": "gptq"}}


def correlation(name: str, data: Path) -> tuple[int, float, float]:
    """How many units there are, their rank correlation, and the sum of their scores over that of their trials."""
    task = load_task(name, data)
    model, batches = task.source.model, list(Batches(task.calibration))
    scores = quant.tune(model, batches, RECIPE, float_macs=1, cache=False).measured.sensitivity
    plan = quant.make_plan(model, batches[0], RECIPE)
    streamed = StreamedModel(model, plan, batches[0], batches)
    quantization, held_out = streamed.quantization, list(Batches(task.evaluation[: TRIAL_BATCHES[name]]))

    def logits(runner: Float | Reading) -> list[torch.Tensor]:
        with torch.no_grad(), running(runner):
            outputs = [batch(quantization.model) for batch in held_out]
        return [getattr(output, "logits", output).flatten(0, -2) for output in outputs]

    pairs = []
    with streamed.spool(None) as spool:
        streamed.quantize(batches, spool)
        with streamed.store.loaded(name for name, _ in quantization.model.named_parameters()):
            reference = logits(Float(quantization))
            for names in (names for names in sharing_groups(plan) if names[0] in scores):
                own = {each: spool.get(each) for name in names for each in quantization.layers[name].weights.values()}
                pairs.append((scores[names[0]], mean_kl(reference, logits(Reading(quantization, own.get)))))
    scored, tried = zip(*pairs, strict=True)
    return len(pairs), spearmanr(scored, tried).statistic, sum(scored) / sum(tried)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(TRIAL_BATCHES)}")
    parser.add_argument("--data", type=Path, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Units | Rank correlation | Scores / trials |\n|---|---|---|---|")
    for name in options.models or TRIAL_BATCHES:
        print("| {} | {} | {:.2f} | {:.2f} |".format(name, *correlation(name, options.data)), flush=True)


if __name__ == "__main__":
    main()
