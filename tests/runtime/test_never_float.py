"""A prepared model never runs a planned layer in float, or the original's modules, without saying so."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import quant
from quant import QuantplanError
from tests import zoo
from tests.runtime.support import calibrated, everything, run, symmetric
from tests.zoo import Lambda

close = torch.testing.assert_close
W3A3 = everything(weights={"bits": 3}, activations={"bits": 3, "mode": "dynamic"})


def product(x, weight):
    return symmetric(x, 3) @ symmetric(weight.detach(), 3, 1).T


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Parameter(torch.randn(8, 8))

    def encode(self, x):
        return x @ self.projection.T

    def forward(self, x):
        return self.encode(x)

    def halve(self):
        self.projection.data.mul_(0.5)

    def fit(self, x, steps):
        optimizer = torch.optim.SGD([self.projection], 0.1, weight_decay=0.1, foreach=True)
        for _ in range(steps):
            optimizer.zero_grad()
            self(x).square().mean().backward()
            optimizer.step()


def test_a_method_other_than_forward_is_quantized():
    model, x = Encoder(), torch.randn(4, 8)
    close(calibrated(model, x, W3A3).encode(x), product(x, model.projection))


def test_a_method_can_still_write_to_the_weights_and_train_them():
    model, x = Encoder(), torch.randn(4, 8)
    inside, outside = calibrated(model, x, W3A3), calibrated(model, x, W3A3)
    inside.halve()
    inside.fit(x, 3)
    Encoder.halve(outside)
    Encoder.fit(outside, x, 3)
    assert torch.equal(inside.projection, outside.projection)


def test_a_pruned_layer_is_quantized_when_it_is_called_alone():
    model, x = nn.Sequential(prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.3)), torch.randn(4, 8)
    prepared = calibrated(model, x, W3A3)
    assert torch.equal(prepared[0](x), prepared(x))


class Caching(nn.Linear):
    transposed = None

    def forward(self, x):
        if self.transposed is None:
            self.transposed = self.weight.t().contiguous()
        return x @ self.transposed


def test_a_weight_that_the_model_caches_stays_quantized_and_a_float_cache_is_named():
    model, x = nn.Sequential(Caching(8, 8)), torch.randn(4, 8)
    prepared = calibrated(model, x, W3A3)
    for _ in range(2):
        close(run(prepared, x), product(x, model[0].weight))
    prepared[0].transposed = model[0].weight.detach().T
    with pytest.warns(UserWarning, match="0 ran without its planned weight"):
        prepared(x)


def test_a_weight_that_is_loaded_on_demand_is_quantized():
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False)), torch.randn(4, 8)
    prepared, fresh = calibrated(model, x, W3A3), model[0].weight.detach().flip(1)
    prepared[0].register_forward_pre_hook(lambda module, _: setattr(module, "weight", nn.Parameter(fresh)))
    close(run(prepared, x), product(x, fresh))


def test_a_write_through_data_shows_at_once():
    model, x = nn.Linear(512, 512, bias=False), torch.randn(4, 512)
    prepared = calibrated(model, x, W3A3)
    for row in range(5):
        run(prepared, x)
        prepared.weight.data[row] = 0
        assert not run(prepared, x)[:, row].any()


class Closing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.fc, self.seen = nn.Linear(8, 8, bias=False), {}
        self.fc.register_forward_hook(lambda _, inputs, output: self.seen.update(last=output))
        self.steps = [
            {
                "lambda": lambda x: self.fc(x),
                "default": lambda x, layer=self.fc: layer(x),
                "partial": partial(lambda x: self.fc(x)),
                "nested": (lambda inner: lambda x: inner(x))(self.fc.__call__),
            }[how]
        ]

    def forward(self, x):
        self.steps[0](x)
        return self.seen["last"]


@pytest.mark.parametrize("how", ["lambda", "default", "partial", "nested"])
def test_hooks_and_lambdas_run_the_copy(how):
    model, x = Closing(how), torch.randn(4, 8)
    prepared = calibrated(model, torch.randn(4, 8), W3A3)
    close(run(prepared, x), product(x, model.fc.weight))
    assert not model.seen


def test_an_expert_that_gets_no_rows_is_named_and_runs_until_it_gets_some():
    parts = {"usual": nn.Linear(4, 4), "rare": nn.Linear(4, 4)}
    model = Lambda(lambda m, x: torch.cat([m.usual(x[x[:, 0] < 9]), m.rare(x[x[:, 0] >= 9])]), **parts)
    x = torch.randn(6, 4)
    prepared = quant.prepare(model, quant.make_plan(model, x, everything(weights={"rounding": "gptq"}), "eager"), x)
    with pytest.warns(UserWarning, match="never fired in calibration: rare"):
        quant.calibrate(prepared, [x])
    assert run(prepared, x).shape == (6, 4)
    with pytest.raises(QuantplanError, match="rare is not calibrated"):
        prepared(x + 20)


class Checkpointed(nn.Module):
    wrap = staticmethod(lambda function, x: function(x))

    def __init__(self):
        super().__init__()
        self.stem, self.weight = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 8))

    def attend(self, x):
        query = F.linear(x, self.weight)
        return (query @ query.mT).softmax(-1) @ x

    def forward(self, x):
        x = self.stem(x)
        return self.wrap(self.attend, (x @ x.mT) @ x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant):
    x, four = torch.randn(2, 5, 8), {"bits": 4}
    prepared = calibrated(Checkpointed(), x, W3A3 | {"matmuls": {"scores": four, "context": four, "other": four}})

    def gradients():
        prepared.zero_grad()
        prepared(x).square().sum().backward()
        return {name: each.grad.clone() for name, each in prepared.named_parameters()}

    expected = gradients()
    prepared.wrap = partial(checkpoint, use_reentrant=reentrant)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        close(gradients(), expected)
    prepared.wrap = lambda _, x: checkpoint(lambda x: F.linear(x, prepared.weight), x, use_reentrant=reentrant)
    with pytest.warns(UserWarning, match="will compute the model again in float"):
        prepared(x)


def test_torch_compile_gives_the_same_result():
    model, x = zoo.residual()
    prepared = calibrated(model, x, W3A3)
    assert torch.equal(run(torch.compile(prepared, backend="eager"), x), run(prepared, x))


def test_a_replica_quantizes_its_own_weight():
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False)), torch.randn(4, 8)
    replica = calibrated(model, x, W3A3)[0]._replicate_for_data_parallel()
    replica.weight, replica.bias = model[0].weight.detach().flip(1), None
    close(replica(x), product(x, replica.weight))


def test_a_plan_whose_products_have_shifted_is_refused_or_flagged():
    def forward(self, x):
        x = self.fc(x @ x.mT @ x if self.mixes else x)
        return (x @ x.mT).softmax(-1) @ x

    model, x = Lambda(forward, fc=nn.Linear(8, 8), mixes=False), torch.randn(2, 5, 8)
    plan = quant.make_plan(model, x, {"matmuls": {"scores": {"bits": 8}}})
    model.mixes = True
    with pytest.raises(QuantplanError, match="computes 4 activation products, but the plan was made for 2"):
        quant.prepare(model, plan, x)
    older = copy.deepcopy(plan)
    older.matmuls["/matmul_0"].among = 0
    with pytest.warns(UserWarning, match="products that the plan lacks"):
        quant.prepare(model, older, x)
