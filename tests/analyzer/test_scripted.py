"""Saved and scripted modules, with their branches and loops."""

import pytest
import torch
from torch import nn
from torch.jit._script import script
from torch.jit._serialization import save
from torch.jit._trace import trace

import quant
from analyzer import analyze, capture
from analyzer.capture import torchscript
from tests import zoo
from tests.zoo import Lambda

pytestmark = pytest.mark.filterwarnings("ignore")


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a, self.b, self.last = (nn.Linear(4, 4) for _ in range(4))


class Branches(Parts):
    def forward(self, x):
        y = self.first(x)
        y = self.a(y.relu()).sigmoid() if bool(y.sum() > 0) else self.b(y).abs()
        return self.last(y)


class Loops(Parts):
    def forward(self, x):
        y = self.first(x).relu()
        for _ in range(int(x.abs().sum()) + 2):
            y = self.a(y)
        return self.last(self.b(y).relu())


class WritesInLoop(Parts):
    def forward(self, x):
        y, z = self.first(x).relu(), x
        for _ in range(int(x.abs().sum()) + 2):
            z = self.a(y)
            y.sub_(1.0)
        return self.last(z) + self.b(y)


class WritesInBranch(Parts):
    def forward(self, x):
        y = self.first(x)
        if bool(y.sum() > 0):
            y.relu_()
        return self.last(y)


class WritesThroughALoopVariable(Parts):
    def forward(self, x):
        y = self.first(x).relu()
        z = y
        for _ in range(int(x.abs().sum()) + 2):
            z = z.sub_(1.0)
        return self.last(y)


class MaybeNone(Parts):
    def forward(self, x):
        extra = x if bool(x.sum() > 0) else None
        y = self.first(x)
        if extra is None:
            y = self.a(y)
        return self.last(y)


class KeepsState(Parts):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        self.gain = -self.gain
        return self.last(self.first(x).relu() * self.gain)


class GrowsAList(Parts):
    def forward(self, x):
        seen = [self.first(x).relu()]
        for _ in range(int(x.abs().sum()) + 2):
            seen.append(self.a(seen[-1]))
        return self.last(self.b(torch.cat(seen)))


@pytest.mark.parametrize(
    ("cls", "single_sided"),
    [
        (Branches, {"first": False, "a": True, "b": False, "last": True}),
        (Loops, {"first": False, "a": False, "b": False, "last": True}),
        (WritesInLoop, {"first": False, "a": False, "last": False, "b": False}),
        (WritesInBranch, {"first": False, "last": False}),
        (WritesThroughALoopVariable, {"first": False, "last": False}),
        (MaybeNone, {"first": False, "a": False, "last": False}),
        (KeepsState, {"first": False, "last": False}),
        (GrowsAList, {"first": False, "a": False, "b": False, "last": False}),
    ],
)
def test_every_path_counts(cls, single_sided):
    facts = analyze(capture(script(cls()), torch.randn(2, 4)))
    facts.graph.lint()
    assert {name: facts.input_range(name).single_sided for name in facts.layers} == single_sided
    assert facts.with_role("first") == ["first"]
    assert "last" in facts.with_role("last")
    assert "first" not in facts.with_role("last")


@pytest.mark.parametrize("frontend", ["jit", "eager"])
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_a_saved_file_gets_the_plan_of_its_model(tmp_path, name, how, frontend):
    model, x = zoo.vision(name)
    save(script(model) if how == "script" else trace(model, x), str(tmp_path / "model.pt"))
    loaded = torchscript.load(str(tmp_path / "model.pt"))
    plan, wanted = quant.make_plan(loaded, x, frontend=frontend), quant.make_plan(model, x, frontend="eager")
    assert {n: (v.roles, v.input_range, v.size) for n, v in plan.layers.items()} == {
        n: (v.roles, v.input_range, v.size) for n, v in wanted.layers.items()
    }
    assert plan.warnings == []


def test_a_scripted_detector():
    model, example = zoo.detector(rpn_post_nms_top_n_test=8)
    scripted, plain = (analyze(capture(each, example, "jit")) for each in (script(model), model))
    assert scripted.layers.keys() == plain.layers.keys()
    for role in ("first", "last", "shortcut", "fpn", "rpn"):
        assert scripted.with_role(role) == plain.with_role(role)


def test_a_scripted_module_in_train_mode_is_not_changed():
    model, x = zoo.residual()
    scripted = script(model.train())
    capture(scripted, x + 5, "jit")
    assert scripted.training
    assert not scripted.norm.running_mean.any()


@pytest.mark.parametrize("frontend", ["jit", "eager"])
def test_a_scripted_part_of_an_ordinary_model(frontend):
    inner = script(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    model = Lambda(lambda self, x: self.head(self.inner(x)), inner=inner, head=nn.Linear(4, 2))
    facts = analyze(capture(model, torch.randn(1, 4), frontend))
    assert facts.roles == {"inner.0": ["first"], "head": ["last"]}
    assert facts.input_range("head").single_sided
    assert model.inner is inner
