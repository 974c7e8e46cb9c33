"""What the rest of quantplan may ask of a runtime."""

from collections.abc import Collection, Iterator

from analyzer import Facts

from ..plans.plan import LayerPlan, Plan
from ..plans.specs import InputSpec, WeightSpec
from .integer_runs import IntegerRuns, find_runs, integer_convolutions

WIDTHS = range(2, 9)

_MAX_ASYMMETRIC_BITS = 5
_GROUP_SIZES = (128, 64, 32)
_GROUPED_KINDS = ("linear", "experts", "embedding")


class Target:
    """The target `any`: the prepared model, which runs every setting. A real runtime overrides what it narrows."""

    name = "any"
    file_format = "quantplan"  # the writer whose files it loads
    rounds_outputs = False  # its integer kernels write integers, and the prepared model does the same
    has_wide_inputs = False  # a fragile layer gets 16-bit inputs, where other targets leave it in float
    pairs_every_operator = False  # so export measures the ranges that the plan has no step for
    has_fp8_cache = True  # its files can ask for one
    allowed_findings: tuple[str, ...] = ()  # what `check` would flag in other plans, but is usual here

    def refusal(self, layer: LayerPlan) -> str | None:
        """Why it cannot run a quantized layer as it is planned, on the kernels that it is used for."""
        return None

    def fused(self, plan: Plan) -> list[list[str]]:
        """Groups of layers that it runs as one, and that must have one setting."""
        return []

    def settle(self, layer: LayerPlan) -> LayerPlan:
        """A layer as the recipe decided it, moved to the nearest setting that this runtime has.

        `weight` may not divide the layer's width yet. Whatever is changed is said in `why`.
        """
        return layer

    def settle_plan(self, plan: Plan) -> None:
        """Settles a new plan in place. A runtime whose layers depend on each other overrides this."""
        plan.layers |= {name: self.settle(layer) for name, layer in plan.layers.items() if layer.quantized}

    def runs(self, facts: Facts, plan: Plan) -> IntegerRuns:
        """The tensors, other than the layers' inputs, that it may hold in integers."""
        return find_runs(facts, plan.integer_ops)

    def rounded_results(self, runs: IntegerRuns, plan: Plan) -> dict[str, InputSpec | None]:
        """Those of them that this plan puts there. One without a setting is only followed."""
        return {name: runs.spec_of(name, plan) for name in runs.written(integer_convolutions(plan))}

    def faster_in_float(self, plan: Plan, facts: Facts, pinned: Collection[str]) -> list[str]:
        """The quantized layers that make the model slower on it, apart from those that are pinned."""
        return []

    def times(self, layers: Collection[LayerPlan]) -> list[float]:
        """What its kernels take for these layers, for each kind of work that they were measured on, in any one unit."""
        return []

    def usual_times(self, plan: Plan) -> list[float]:
        """The same for a plan of this size, as the runtime's own quantizer would make it."""
        return []

    def input_block(self, layer: LayerPlan) -> int | None:
        """If its kernel rounds the layer's input to 8 bits unasked: how many numbers share a scale."""
        return None

    def warnings(self, plan: Plan) -> list[str]:
        """What a user should know of this plan on this runtime, such as what it will not load."""
        return []

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        """What tuning may give a layer's weight if widths are free. Those that `refusal` rules out are dropped."""
        planned = layer.weight
        assert planned
        if planned.format != "int":
            yield planned
            return
        for bits in WIDTHS:
            weight = planned.model_copy(update={"bits": bits})
            yield weight
            # With many scales their own width counts, and with few bits a zero point is worth its room.
            for grouped in (weight, *regrouped(layer, weight)):
                if not grouped.group_size:
                    yield grouped
                    continue
                yield (compact := grouped.model_copy(update={"scale_type": "float16"}))
                if bits <= _MAX_ASYMMETRIC_BITS:
                    yield compact.model_copy(update={"asymmetric": True})


def skip_products(plan: Plan, why: str) -> list[str]:
    """Leaves every product in float. Returns those that were quantized."""
    names = [name for name, product in plan.matmuls.items() if product.quantized]
    plan.matmuls |= {name: plan.matmuls[name].model_copy(update={"action": "skip", "why": why}) for name in names}
    return names


def regrouped(layer: LayerPlan, weight: WeightSpec) -> Iterator[WeightSpec]:
    """The same weight with its scales per channel, or in each usual group that fits the layer."""
    if weight.granularity == "tensor" or weight.blocks or layer.kind not in _GROUPED_KINDS:
        return
    width = layer.size.width
    for size in (None, *(size for size in _GROUP_SIZES if width % size == 0 and width > size)):
        if size != weight.group_size:
            yield weight.model_copy(update={"granularity": "group" if size else "channel", "group_size": size})
