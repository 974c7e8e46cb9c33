"""Checks every transform on published architectures: python -m benchmarks.transforms CASES [NAME_REGEX]

CASES is a folder with an `architectures.py` whose CASES each have `name`, `build()` and `example()`.
"""

import argparse
import importlib
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import quant
from analyzer.capture.inputs import read_example, tensors_in
from quant.plans.edits import BUILT_IN
from tests.transforms.families import FAMILIES, expected_pairs, family, randomised, second_block
from tests.zoo import tokens

LIMIT = 1e-4


def outputs(model: nn.Module, example: object) -> list[torch.Tensor]:
    """Every tensor that the model returns, its cache included."""
    with torch.no_grad():
        return tensors_in(read_example(example)(model))


def change(before: list[torch.Tensor], after: list[torch.Tensor]) -> float:
    if [tensor.shape for tensor in before] != [tensor.shape for tensor in after]:
        return torch.inf
    pairs = [(a.double(), b.double()) for a, b in zip(before, after, strict=True) if a.numel()]
    errors = torch.tensor([(a - b).abs().max() / a.abs().max().clamp_min(1e-300) for a, b in pairs])
    return errors.nan_to_num(torch.inf).max().item()


def architectures(folder: Path, pattern: str) -> list[str]:
    sys.path.insert(0, str(folder))
    faults, worst, counts = [], defaultdict(float), defaultdict(int)
    cases = [case for case in importlib.import_module("architectures").CASES if re.search(pattern, case.name)]
    print(f"{'edits, change':20}", *(f"{name:15}" for name in BUILT_IN))
    for case in cases:
        torch.manual_seed(0)
        model, example, other = randomised(case.build()), case.example(), case.example()
        state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        expected, cells = outputs(model, other), []
        for name in BUILT_IN:
            try:
                result = quant.transform(model, example, [name], batches=[example, case.example()], inplace=True)
            except quant.QuantplanError as error:
                faults.append(f"{case.name}: {error}")
                cells.append("refused")
                continue
            error, edits = change(expected, outputs(model, other)), len(result.steps[0].edits)
            restored = result.undo().state_dict()
            is_exact = list(restored) == list(state) and all(torch.equal(restored[key], state[key]) for key in state)
            if not is_exact or not all(map(torch.equal, expected, outputs(model, other))):
                faults.append(f"{case.name}: undoing {name} is not exact")
            if error > LIMIT:
                faults.append(f"{case.name}: {name} changes the outputs by {error:.1e}")
            worst[name], counts[name] = max(worst[name], error), counts[name] + edits
            cells.append(f"{edits:3} {error:.1e}")
        print(f"{case.name:20}", *(f"{cell:15}" for cell in cells), flush=True)
    print(f"{f'all {len(cases)}':20}", *(f"{f'{counts[name]} {worst[name]:.1e}':15}" for name in BUILT_IN))
    return faults


def batch_norms() -> list[str]:
    import timm
    import torchvision
    import transformers

    builders = {
        "torchvision ResNet-50": torchvision.models.resnet50,
        "timm ResNet-50": lambda: timm.create_model("resnet50"),
        "transformers ResNet-50": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig()),
        "timm EfficientNet-B0": lambda: timm.create_model("efficientnet_b0"),
    }
    faults = []
    for name, build in builders.items():
        torch.manual_seed(0)
        model, other = randomised(build()), torch.randn(2, 3, 96, 80)
        folded = quant.transform(model, torch.randn(1, 3, 64, 64), ["fold_batchnorm"]).model
        had, left = (sum(isinstance(m, nn.BatchNorm2d) for m in each.modules()) for each in (model, folded))
        error = change(outputs(model, other), outputs(folded, other))
        print(f"{name}: {had - left} of {had} batch norms folded, change {error:.1e}")
        faults += [name] * bool(left or error > LIMIT)
    return faults


def language_models() -> list[str]:
    faults = []
    for name in FAMILIES:
        torch.manual_seed(0)
        model, example = family(name)
        plan, other = quant.make_plan(model, example), tokens(13, 2)
        smoothed = quant.transform(model, example, [{"smooth": {"cache": True}}], batches=[tokens(16, 4)]).model
        error = change(outputs(model, other)[:1], outputs(smoothed, other)[:1])
        is_right = second_block(plan) == expected_pairs(name)
        print(f"{name}: {len(plan.smoothing)} pairs, {'as' if is_right else 'NOT as'} expected, logits {error:.1e}")
        faults += [name] * (not is_right or error > LIMIT)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("pattern", nargs="?", help="only these architectures, and nothing else")
    arguments = parser.parse_args()
    faults = architectures(arguments.cases, arguments.pattern or "")
    if not arguments.pattern:
        faults += batch_norms() + language_models()
    print(*(f"MISSED {fault}" for fault in faults), sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
