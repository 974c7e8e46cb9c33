"""Qualcomm's NPU, through ONNX Runtime's QNN provider. Each integer operator reads and writes 8 or 16 bits."""

from typing import get_args

from analyzer import Facts

from ..plans.plan import Plan
from ..plans.specs import WIDE_BITS, InputSpec, IntegerOp
from .integer_runs import IntegerRuns, find_runs, output_of
from .onnx_target import Accelerator


class Qnn(Accelerator):
    name = "qnn"
    title = "Qualcomm's back end"
    takes = "symmetric int8 or int4 weights with static inputs of 8 or 16 bits"
    fixes_shapes = has_wide_inputs = pairs_every_operator = True
    weight_bits, input_bits = (4, 8), (8, WIDE_BITS)

    def settle_plan(self, plan: Plan) -> None:
        plan.integer_ops = list(get_args(IntegerOp))

    def runs(self, facts: Facts, plan: Plan) -> IntegerRuns:
        return find_runs(facts, plan.integer_ops, self.kinds)

    def rounded_results(self, runs: IntegerRuns, plan: Plan) -> dict[str, InputSpec | None]:
        """A 16-bit input is made from 16-bit results. So is the model's output, which no later layer averages."""
        layers = {name: layer for name, layer in plan.layers.items() if layer.quantized and not self.refusal(layer)}
        fragile = {name for name, layer in layers.items() if layer.is_wide}
        endings = {output_of(name) for name, layer in layers.items() if "last" in layer.roles}
        for name, result in runs.results.items():
            if not endings.isdisjoint(result.operands):
                endings.add(name)
        leaving = {name for name in map(output_of, fragile) if name in runs.results and runs.results[name].leaves_run}
        wide = runs.behind(runs.read_by(fragile)) | leaving | endings
        return {name: runs.spec_of(name, plan, WIDE_BITS if name in wide else 8) for name in runs.possible(layers)}
