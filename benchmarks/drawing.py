"""How long drawing takes, against planning. CPU time, Graphviz's process included.

python -m benchmarks.drawing [--pictures DIR]
"""

import argparse
import gc
import logging
import resource
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers

import analyzer
import quant
from quant.sources.models.loading import Source, load_model

from .planning import GIANTS

ROUNDS = 5


def cpu_seconds(work: Callable[[], object]) -> float:
    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    gc.collect()
    start = used()
    work()
    return used() - start


def models() -> Iterator[tuple[str, Source]]:
    for name in ("resnet50", "fasterrcnn_resnet50_fpn", "densenet121"):
        yield name, load_model(f"torchvision:{name}")
    configs = {"bert-base": ("BertConfig", {}), **GIANTS}
    for name, (config_class, sizes) in configs.items():
        with tempfile.TemporaryDirectory() as folder:
            getattr(transformers, config_class)(dtype="bfloat16", **sizes).save_pretrained(folder)
            yield name, load_model(folder, no_weights=True)


def refusal(facts: analyzer.Facts, plan: quant.Plan) -> None:
    try:
        quant.draw(facts, plan=plan, view="ops", fold=False)
    except quant.QuantplanError:
        return
    raise AssertionError("every op of this model was expected to be too many")


def measure(name: str, source: Source, pictures: Path | None) -> None:
    plan = quant.make_plan(source.model, source.example, frontend="eager")
    facts = analyzer.analyze(analyzer.capture(source.model, source.example, "eager"))
    works = {
        "plan": lambda: quant.make_plan(source.model, source.example, frontend="eager"),
        "draw": lambda: quant.draw(facts, plan=plan).svg,
        "capture and draw": lambda: quant.draw(source.model, source.example, plan, frontend="eager").svg,
    }
    if name in GIANTS:
        works["refuse all ops"] = lambda: refusal(facts, plan)
    rounds = [[cpu_seconds(work) for work in works.values()] for _ in range(ROUNDS)]
    best = dict(zip(works, map(min, zip(*rounds, strict=True)), strict=True))
    drawing = quant.draw(facts, plan=plan)
    times = "  ".join(f"{what} {seconds:.2f} s" for what, seconds in best.items())
    print(f"{name:24}{len(facts.graph):6} ops {len(drawing.boxes):3} boxes  {times}", end="  ")
    print(f"draw/plan {best['draw'] / best['plan']:.2f}", flush=True)
    if pictures:
        for suffix in ("svg", "png"):
            drawing.save(pictures / f"{name}.{suffix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pictures", type=Path, help="a folder to save the pictures in")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name, source in models():
        measure(name, source, args.pictures)


if __name__ == "__main__":
    main()
