"""TensorRT's explicit quantization: symmetric int8 at the layers' inputs, and on the shortcut of a residual sum.

It fuses a convolution with its norm, the sum and the activation after it, so no rounding may come between those.
"""

from analyzer import Facts, Node, Value

from ..plans.plan import Plan
from ..plans.specs import InputSpec, WeightSpec
from .integer_runs import IntegerRuns, Result, Step, before_norm, integer_convolutions, key_of, output_of, sole_user
from .onnx_target import Accelerator


class TensorRt(Accelerator):
    name = "tensorrt"
    title = "TensorRT"
    takes = "symmetric int8 weights with static, signed and symmetric int8 inputs"
    weight_bits = input_bits = (8,)

    def missing_form(self, kind: str, weight: WeightSpec | None, given: InputSpec | None) -> str | None:
        has_zero_point = given and given.format == "int" and given != _symmetric(given)
        return super().missing_form(kind, weight, given) or (
            "unsigned or asymmetric inputs" if has_zero_point else None
        )

    def settle_plan(self, plan: Plan) -> None:
        for layer in plan.layers.values():
            if layer.input and layer.input != _symmetric(layer.input):
                layer.input = _symmetric(layer.input)
                layer.why += "; symmetric, as TensorRT has no zero point"
        for side in (side for product in plan.matmuls.values() for side in (product.left, product.right)):
            side.input = side.input and _symmetric(side.input)

    def runs(self, facts: Facts, plan: Plan) -> IntegerRuns:
        ends: dict[Value, tuple[str, list[Node]]] = {}  # what each convolution becomes inside its fused kernel
        for name, layer in facts.layers.items():
            if layer.kind == "conv" and len(layer.calls) == 1:
                chain = [layer.calls[0].node]
                while node := sole_user(facts, chain[-1].output, ("copy",) if chain[1:] else ("batch_norm", "copy")):
                    chain.append(node)
                ends[chain[-1].output] = name, chain[1:]
        runs = IntegerRuns()
        for add in facts.graph.find("add"):
            # A projection is shallower than the branch beside it, so it is the shortcut.
            branches = sorted(facts.flow.activations(add), key=facts.flow.depth.__getitem__, reverse=True)
            main = next((each for each in branches if each in ends and each.users == [add]), None)
            if main and len(set(branches)) == 2 and branches[0].shape == branches[1].shape:
                branches.remove(main)
                _add_shortcut(runs, facts, *ends[main], branches[0])
        return runs

    def rounded_results(self, runs: IntegerRuns, plan: Plan) -> dict[str, InputSpec | None]:
        shortcuts = {name for name, result in runs.results.items() if result.op == "shortcut"}
        return {
            name: _symmetric(runs.spec_of(name, plan)) if name in shortcuts else None
            for name in runs.possible(integer_convolutions(plan))
        }


def _symmetric(spec: InputSpec) -> InputSpec:
    return spec.model_copy(update={"signed": True, "asymmetric": False})


def _add_shortcut(runs: IntegerRuns, facts: Facts, layer: str, followers: list[Node], shortcut: Value) -> None:
    """The sum is known by the convolution's result, and rounds its other operand."""
    output, name, proved = output_of(layer), f"{layer}/shortcut", facts.ranges[shortcut]
    has_norm = any(node.op == "batch_norm" for node in followers)
    readers = [other for other, each in facts.layers.items() if {call.data for call in each.calls} == {shortcut}]
    runs.results[output] = Result("layer", layer, shortcut.numel, after_norm=has_norm)
    runs.results[name] = Result("shortcut", layer, shortcut.numel, bounds=(proved.low, proved.high), readers=readers)
    for node in followers:
        operand = before_norm(output) if node.op == "batch_norm" else output
        runs.steps[key_of(node.op, [operand])] = Step(output, rounds=False)
    runs.steps[key_of("add", [output])] = Step(name, gate=name, ends_run=True)
