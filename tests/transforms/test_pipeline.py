import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import quant
from quant.transforms import (
    ConstantDiffer,
    Declined,
    Edit,
    GraphDiffer,
    Summary,
    Timing,
    VerificationError,
    Verifier,
    compose,
    define,
    instrument,
)
from tests import zoo
from tests.transforms.checks import assert_close, pickled, run, transformed
from tests.transforms.families import randomised


@pytest.fixture
def residual():
    model, example = zoo.residual()
    return randomised(model), example


def scaling_head(preserves, factor=2.0):
    @define(preserves=preserves)
    def scale_head(subject):
        yield Edit(["head"], partial(subject.model.head.weight.data.mul_, factor))
        yield Declined(["stem"], "it is not the head")

    return scale_head


def raising(error):
    @define(preserves=True)
    def half_done(subject):
        def apply():
            subject.model.a.weight.data.zero_()
            subject.model.b = nn.Identity()
            subject.model.side.register_forward_hook(lambda *_: 0)
            raise error

        yield Edit(["a"], apply)

    return half_done


@instrument
class Log:
    def __init__(self, veto=()):
        self.events, self.veto = [], veto

    def setup(self, subject):
        self.events.append("setup")

    def allow(self, step, subject):
        return step.name not in self.veto

    def before(self, step, subject):
        self.events.append(f"before {step.name}")

    def after(self, step, subject):
        self.events.append(f"after {step.name}")

    def failed(self, step, subject, error):
        self.events.append(f"failed {step.name} {type(error).__name__}")

    def teardown(self, subject):
        self.events.append("teardown")


def test_the_default_is_a_copy_that_shares_nothing(residual):
    model, example = residual
    result = quant.transform(model, example, ["fold_batchnorm"])
    assert isinstance(model.norm, nn.BatchNorm2d) and isinstance(result.model.norm, nn.Identity)
    assert {p.data_ptr() for p in model.parameters()}.isdisjoint(p.data_ptr() for p in result.model.parameters())
    result.undo()
    assert result.model is model


def test_a_users_transform_is_reported_and_undone(residual):
    model, example = residual
    weight = model.head.weight
    original = weight.detach().clone()
    result = quant.transform(model, example, scaling_head(False), [summary := Summary()], inplace=True)
    assert torch.equal(weight, original * 2)
    assert result.touched == {"scale_head": ["head"]}
    assert result.declined == {"scale_head": {"stem": "it is not the head"}}
    assert str(result) == str(summary) == "scale_head: 1 edit\n  declined stem: it is not the head"
    result.undo()
    assert model.head.weight is weight and torch.equal(weight, original)


def test_compositions_nest_and_promise_what_all_their_parts_do(residual):
    both = compose("fold_batchnorm", compose(["fuse_bias"], {"name": "to_nhwc"}))
    assert both.preserves and not compose(both, scaling_head(False)).preserves
    result = transformed(*residual, both)
    assert [step.name for step in result.steps] == ["fold_batchnorm", "fuse_bias", "to_nhwc"]
    assert_close(run(pickled(result.model), residual[1]), run(*residual))


def test_the_verifier_names_the_transform_that_broke_its_promise(residual):
    log = Log()
    with pytest.raises(VerificationError, match=r"^scale_head promised the same outputs"):
        quant.transform(*residual, ["fold_batchnorm", scaling_head(True, 1.01), "fuse_bias"], [log])
    assert log.events[-3:] == ["before scale_head", "failed scale_head VerificationError", "teardown"]
    assert quant.transform(*residual, scaling_head(True, 1.01), [Verifier(0.1)]).touched
    assert quant.transform(*residual, scaling_head(True), verify=False).touched
    with pytest.raises(VerificationError, match="NaN"):
        quant.transform(*residual, scaling_head(True, torch.nan))


@pytest.mark.parametrize(("nudge", "passes"), [(1e-6, True), (1e-2, False)])
def test_a_tie_that_rounding_breaks_the_other_way_is_no_failure(nudge, passes):
    model = zoo.Lambda(lambda m, x: x[0, m.gate(x).topk(1).indices], gate=nn.Linear(2, 2)).eval()
    model.gate.weight.data.zero_()
    model.gate.bias.data = torch.tensor([1.0, 1.0 - nudge / 2])

    @define(preserves=True)
    def flip(subject):
        yield Edit(["gate"], partial(subject.model.gate.bias[1].add_, nudge))

    example = torch.tensor([[3.0, 7.0]])
    if passes:
        assert quant.transform(model, example, flip).model(example) == 7 != model(example)
    else:
        with pytest.raises(VerificationError):
            quant.transform(model, example, flip)


@pytest.mark.parametrize("error", [RuntimeError("no"), KeyboardInterrupt()])
def test_a_failure_or_an_interrupt_rolls_everything_back(residual, error):
    model, example = residual
    expected, modules, log = run(model, example), list(model.modules()), Log()
    with pytest.raises(type(error)):
        quant.transform(model, example, ["fold_batchnorm", "to_nhwc", raising(error)], [log], inplace=True)
    assert list(model.modules()) == modules and not any("forward" in vars(module) for module in modules)
    assert torch.equal(run(model, example)[0], expected[0])
    assert log.events[-2:] == [f"failed half_done {type(error).__name__}", "teardown"]


def test_hooks_run_in_order_and_a_veto_skips_one_transform(residual):
    log, timing = Log(veto=["fold_batchnorm"]), Timing()
    result = quant.transform(*residual, ["fold_batchnorm", "fuse_bias"], [log, timing])
    assert log.events == ["setup", "before fuse_bias", "after fuse_bias", "teardown"]
    assert isinstance(result.model.norm, nn.BatchNorm2d) and result.steps[0].vetoed
    assert [name for name, _ in timing.seconds] == ["fuse_bias"] and str(timing).startswith("fuse_bias: ")


def test_a_failed_setup_unwinds_the_earlier_ones(residual):
    @instrument
    class Broken:
        def setup(self, subject):
            raise OSError("full")

    early, late = Log(), Log()
    with pytest.raises(OSError, match="full"):
        quant.transform(*residual, "fuse_bias", [early, Broken(), late])
    assert (early.events, late.events) == (["setup", "teardown"], [])


def test_the_diffs_show_a_fold(residual):
    model, example = residual
    graphs, constants = GraphDiffer(), ConstantDiffer()
    quant.transform(model, example, "fold_batchnorm", [graphs, constants])
    assert graphs.diffs[0][1].counts == {"batch_norm": -1}
    diff, norm = constants.diffs[0][1], model.norm
    assert list(diff.changed) == ["stem.weight", "stem.bias"] and "norm.running_var" in diff.removed
    assert torch.allclose(diff.ratios("stem.weight"), norm.weight.abs() / (norm.running_var + norm.eps).sqrt())
    assert "- 1 batch_norm in norm" in str(graphs) and "~ stem.weight: channel peaks" in str(constants)


def test_the_diffs_decorate_a_function(residual):
    model, example = residual
    graphs, constants = GraphDiffer(example), ConstantDiffer(example)

    @graphs
    @constants
    def surgery(model, factor):
        model = copy.deepcopy(model)
        model.head.weight.data[3] *= factor
        model.a.weight.data = model.a.weight.data.flip(-1)  # the same ranges, but another weight
        model.norm = nn.Tanh()
        return model

    assert isinstance(surgery(model, factor=4).norm, nn.Tanh)
    ((name, diff),) = constants.diffs
    assert name == "surgery" and list(diff.changed) == ["a.weight", "head.weight"]
    assert diff.ratios("head.weight").tolist() == [1, 1, 1, 4, 1, 1, 1, 1, 1, 1]
    assert graphs.diffs[0][1].counts == {"tanh": 1, "batch_norm": -1}


def test_only_narrows_a_transform():
    model, example = zoo.bert()
    result = quant.transform(model, example, [{"fuse_bias": {"only": ["*.1.*.query", "classifier"]}}])
    assert result.touched["fuse_bias"] == ["bert.encoder.layer.1.attention.self.query", "classifier"]


def test_a_dataloader_is_an_example_and_batches():
    model = randomised(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)))
    loader = DataLoader(TensorDataset(torch.randn(6, 4), torch.zeros(6)), batch_size=2)
    from_loader = quant.transform(model, loader, "smooth", batches=loader).model
    from_generator = quant.transform(model, loader, "smooth", batches=(x for x, _ in loader)).model
    assert torch.equal(from_loader[0].weight, from_generator[0].weight)
    assert not torch.equal(from_loader[0].weight, model[0].weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transforms": ["fold_bn"]}, "Did you mean 'fold_batchnorm'"),
        ({"transforms": [print]}, "decorated with `define`"),
        ({"transforms": [{"smooth": {"alpha": 2}}]}, "alpha"),
        ({"transforms": [{"fuse_bias": {"alpha": 0.5}}]}, "option of smooth"),
        ({"transforms": [{"fuse_bias": {"only": ["haed"]}}]}, "matches nothing. Did you mean 'head'"),
        ({"instruments": [Timing]}, "not an instrument"),
        ({"batches": torch.ones(1)}, "list of examples"),
        ({"example": torch.ones(1, 5, 8, 8)}, "failed on the example"),
    ],
)
def test_bad_input_is_explained(residual, arguments, message):
    with pytest.raises(quant.QuantplanError, match=message):
        quant.transform(**{"model": residual[0], "example": residual[1], "transforms": "fuse_bias", **arguments})


def test_a_misspelt_hook_is_refused():
    with pytest.raises(quant.QuantplanError, match="Did you mean 'after'"):
        instrument(type("Mine", (), {"aftr": lambda *_: None}))


def test_a_model_that_magnifies_rounding_is_allowed_that_much():
    model = zoo.Lambda(lambda _, x: (x / 0.0003).sin())
    example, verifier = torch.rand(64) + 0.5, Verifier()
    quant.transform(model, example, "div_to_mul", [verifier])
    assert 1e-4 < verifier.errors[0][1] < 1e-3
    with pytest.raises(VerificationError):
        quant.transform(model, example, "div_to_mul", [Verifier(1e-4)])
