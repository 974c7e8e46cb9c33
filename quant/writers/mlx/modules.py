"""Which modules of mlx-lm hold a weight, by the habits of its models. Where it is installed, it is asked instead."""

from torch import nn

from analyzer import QuantplanError

from .tensors import Module, Weight


def usual_modules(weight: Weight, model: nn.Module) -> list[Module]:
    """A matrix keeps its name. Experts are the three projections of a `switch_mlp`, beside their router."""
    *experts, height = weight.rows_shape
    saved = weight.saved.weight(weight.name).names[0]
    if not experts:
        return [Module(saved, range(height))]
    stacks = dict(model.get_submodule(holder := weight.name.rpartition(".")[0]).named_parameters(holder))
    shapes = [tuple(stack.shape[1:]) for stack in stacks.values()]
    hidden, inner = shapes[-1] if len(shapes[-1]) == 2 else (0, 0)
    if shapes != [(2 * inner, hidden), (hidden, inner)] or weight.layout.summed_axes != (2,):
        raise QuantplanError(
            f"The experts in {holder} have an unusual form, so mlx-lm must be asked how it takes them. "
            "Install the extra quantplan[mlx], or choose another --format."
        )
    first = next(iter(weight.saved.outline(weight.saved.conversions[weight.name])))
    block = first.rsplit(".", 4 if "*" in saved else 2)[0]  # less `experts.0.up_proj.weight`, or `experts.up_proj`
    if weight.name != next(iter(stacks)):
        return [Module(f"{block}.switch_mlp.down_proj", range(hidden))]
    return [
        Module(f"{block}.switch_mlp.gate_proj", range(inner)),
        Module(f"{block}.switch_mlp.up_proj", range(inner, height)),
    ]
