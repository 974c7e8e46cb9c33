import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quant
from analyzer import Opaque, QuantplanError, capture
from tests import zoo

pytestmark = pytest.mark.parametrize("frontend", ["eager", "jit"])


@torch.library.custom_op("quantplan_tests::dense", mutates_args=())
def dense(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight.T).clamp(0, 6)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return torch.from_numpy((x.detach().numpy() @ self.weight.detach().numpy().T).clip(0, 6))


def between(function, **parts):
    return zoo.Lambda(
        lambda m, x: m.last(function(m, m.first(x))), first=nn.Linear(4, 4), last=nn.Linear(4, 4), **parts
    )


def test_a_module_class_is_one_node_and_is_planned(frontend):
    model, example = between(lambda m, x: m.kernel(x), kernel=Kernel()), torch.randn(2, 4)
    opaque = [Opaque(Kernel, "linear", (0, 6))]
    assert [node.op for node in capture(model, example, frontend, opaque=opaque)] == ["linear", "Kernel", "linear"]
    plan = quant.make_plan(model, example, frontend=frontend, opaque=opaque)
    assert list(plan.layers) == ["first", "kernel", "last"] and not plan.warnings
    assert plan.layers["kernel"].quantized and plan.layers["kernel"].size.macs == 32
    assert plan.layers["last"].input_range == (0, 6)


@pytest.mark.parametrize("target", ["quantplan_tests::dense", torch.ops.quantplan_tests.dense, dense])
def test_a_custom_op_is_planned(frontend, target):
    model = between(lambda m, x: dense(x, m.w), w=nn.Parameter(torch.randn(4, 4)))
    plan = quant.make_plan(model, torch.randn(2, 4), frontend=frontend, opaque=[Opaque(target, "linear", (0, 6))])
    assert list(plan.layers) == ["first", "w", "last"] and plan.layers["last"].input_range == (0, 6)


def test_a_function_is_whole_for_one_capture_only(frontend):
    model, example, normalize = between(lambda m, x: F.normalize(x)), torch.randn(2, 4), F.normalize
    before = [node.op for node in capture(model, example, frontend)]
    whole = capture(model, example, frontend, opaque=[Opaque(F.normalize)])
    assert [node.op for node in whole] == ["linear", "normalize", "linear"]
    assert [node.op for node in capture(model, example, frontend)] == before and "div" in before
    assert F.normalize is normalize


def test_a_declared_matmul_is_a_product(frontend):
    product = zoo.Lambda(lambda _, a, b: a @ b)
    model = nn.Sequential(
        between(lambda m, x: m.product(x, x.relu()), product=type("Fused", (zoo.Lambda,), {})(product.function))
    )
    plan = quant.make_plan(
        model, torch.randn(4, 4), frontend=frontend, opaque=[Opaque(type(model[0].product), "matmul")]
    )
    assert [each.right.single_sided for each in plan.matmuls.values()] == [True]


def test_nothing_stays_patched_after_a_failure(frontend):
    model, forward = between(lambda m, x: m.kernel(x[:, :3]), kernel=Kernel()), Kernel.forward
    with pytest.raises(QuantplanError, match="failed on the example"):
        capture(model, torch.randn(2, 4), frontend, opaque=[Opaque(Kernel)])
    assert Kernel.forward is forward and not any("forward" in vars(module) for module in model.modules())


def test_a_declaration_that_never_ran_is_reported(frontend):
    assert "Kernel was declared opaque" in capture(*zoo.residual(), frontend, opaque=[Opaque(Kernel)]).notes[0]


def test_transforms_leave_an_opaque_module_alone(frontend):
    model, example = zoo.residual()
    recipe, opaque = {"transforms": ["fold_batchnorm", "to_nhwc"]}, [Opaque(nn.Conv2d, "conv")]
    plan = quant.make_plan(model, example, recipe, frontend, opaque=opaque)
    assert [record.edits for record in plan.transforms] == [[], []] and len(plan.layers) == 5


@pytest.mark.parametrize(
    ("module", "rank", "op"),
    [
        (nn.InstanceNorm2d(2, affine=True), 4, "instance_norm"),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 4, "upsample_bilinear2d"),
        (nn.Upsample(size=4, mode="trilinear"), 5, "upsample_trilinear3d"),
    ],
)
def test_these_are_whole_by_default(frontend, module, rank, op):
    assert [node.op for node in capture(module, torch.randn([2] * rank), frontend)] == [op]
