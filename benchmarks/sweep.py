"""Plans many model families with both front ends, and judges the plans by real activations.

python -m benchmarks.sweep [NAME_REGEX]
"""

import argparse
import logging
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

import quant
from analyzer.capture.inputs import read_example
from analyzer.errors import brief

from . import small_models

TOLERANCE = 1e-4


def unsound_claims(model: nn.Module, example, plan: quant.Plan, counts: Counter) -> Iterator[str]:
    """Hooks read what each layer really gets: on the example, and on inputs 10 times as large."""
    found = []

    def watch(name: str):
        layer = plan.layers[name]

        def hook(_, args):
            if args and torch.is_tensor(args[0]) and (values := args[0][args[0].isfinite()]).numel():
                low, high = values.min().item(), values.max().item()
                floor, ceiling = layer.input_range
                if (layer.single_sided and low < 0) or low < floor - TOLERANCE or high > ceiling + TOLERANCE:
                    found.append(f"{name} claims {layer.input_range} and read [{low:.4g}, {high:.4g}]")

        return hook

    modules = dict(model.named_modules())
    claims = [name for name, layer in plan.layers.items() if layer.input_range != (-torch.inf, torch.inf)]
    judged = [name for name in claims if name in modules and "direct" not in plan.layers[name].roles]
    counts.update(claims=len(claims), judged=len(judged))
    hooks = [modules[name].register_forward_pre_hook(watch(name)) for name in judged]
    call = read_example(example)
    with torch.no_grad():
        call(model)
        call.map(lambda t: 10 * torch.randn_like(t) if t.is_floating_point() else t)(model)
    for hook in hooks:
        hook.remove()
    yield from found


def differences(jit: quant.Plan, eager: quant.Plan) -> Iterator[str]:
    if list(jit.layers) != list(eager.layers):
        yield f"layers: {sorted(jit.layers.keys() ^ eager.layers.keys())[:4] or 'order'}"
    for key in ("layers", "matmuls", "shared_inputs", "smoothing"):
        one, other = getattr(jit, key), getattr(eager, key)
        if isinstance(one, dict) and one != other:
            name = next(name for name in one | other if one.get(name) != other.get(name))
            yield f"{name}: {one.get(name)!r} != {other.get(name)!r}"
        elif one != other:
            yield f"{key}: {[item for item in one + other if (item in one) != (item in other)][:3]}"


def judge(name: str, build, counts: Counter) -> Iterator[str]:
    torch.manual_seed(0)
    plans = {}
    try:
        model, example = build(name)
        plans["eager"] = quant.make_plan(model, example, frontend="eager")
        counts["planned"] += 1
        plans["jit"] = quant.make_plan(model, example, frontend="jit")
        counts["traced"] += 1
    except Exception as error:  # one failure must not hide the others
        yield f"no {'jit ' if plans else ''}plan: {brief(error)}"
    for plan in plans.values():
        for fault in unsound_claims(model, example, plan, counts):
            counts["unsound"] += 1
            yield f"UNSOUND {fault}"
    if len(plans) == 2:
        found = list(differences(plans["jit"], plans["eager"]))
        counts["agree"] += not found
        yield from (f"front ends differ in {line}" for line in found)
        for frontend, other in (("jit", "eager"), ("eager", "jit")):
            extra = [line for line in plans[frontend].warnings if line not in plans[other].warnings]
            yield from (f"only {frontend} warns: {line}" for line in extra)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    pattern = parser.parse_args().pattern
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    unsound = 0
    for library, names, build in (
        ("transformers", small_models.TRANSFORMERS, small_models.from_transformers),
        ("timm", small_models.TIMM, small_models.from_timm),
    ):
        counts = Counter()
        chosen = [name for name in names if re.search(pattern, f"{library}/{name}")]
        for name in chosen:
            for line in judge(name, build, counts):
                print(f"{name}: {line}", flush=True)
        print(
            f"{library}: {counts['planned']} of {len(chosen)} planned, {counts['traced']} traced, "
            f"{counts['agree']} alike on both front ends; {counts['unsound']} unsound "
            f"of {counts['judged']} range claims judged ({counts['claims']} made)"
        )
        unsound += counts["unsound"]
    return int(unsound > 0)


if __name__ == "__main__":
    sys.exit(main())
