"""The expected layers are model-labelled."""

import pytest
import torch
from torch import nn

from analyzer import analyze, capture
from tests import zoo

pytestmark = pytest.mark.parametrize("frontend", ["jit", "eager"])


def found(model, example, frontend, kind):
    facts = analyze(capture(model, example, frontend))
    return {
        name for name, layer in facts.layers.items() if any(call.node in getattr(facts, kind) for call in layer.calls)
    }


def with_layers(forward):
    return zoo.Lambda(forward, **{name: nn.Linear(4, 4) for name in "abc"}).eval(), torch.randn(6, 4)


@pytest.mark.parametrize(
    ("make", "endings"),
    [(zoo.llama, ("o_proj", "down_proj")), (zoo.gpt2, ("c_proj",)), (zoo.bert, ("output.dense",))],
)
def test_a_transformer_s_block_writes_to_its_stream_twice(frontend, make, endings):
    writers = found(*make(), frontend, "stream_writers")
    assert len(writers) == 4 and all(name.endswith(endings) for name in writers)


@pytest.mark.parametrize(
    ("forward", "writers"),
    [
        (lambda self, x: x + self.b(self.a(x).relu()), {"b"}),
        (lambda self, x: self.c(x) + self.b(self.a(x)).view(2, 3, 4).reshape(6, 4), {"b"}),
        (lambda self, x: x + self.a(x).relu(), set()),
        (lambda self, x: x + 2 * self.a(x), set()),
        (lambda self, x: torch.add(x, self.a(x), alpha=2), set()),
        (lambda self, x: self.a(x) + self.b(x), set()),
        (lambda self, x: x[:1] + self.a(x), set()),
        (lambda self, x: x[:4] + self.a(x[:4]).T, set()),
        (lambda self, x: (x + (y := self.a(x))) * y, set()),
        (lambda self, x: self.a(x) + (x + x.sin()), set()),
    ],
)
def test_only_a_result_that_is_added_as_it_is_writes_to_a_stream(frontend, forward, writers):
    assert found(*with_layers(forward), frontend, "stream_writers") == writers


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (lambda self, x: self.c(self.b(x[self.a(x).sum(1).topk(3).indices])), {"b", "c"}),
        (lambda self, x: self.b(x[self.a(x)[:, 0] > -9]), {"b"}),
        (lambda self, x: self.b(self.a(x).sort(0).values), {"b"}),
        (lambda self, x: self.c(x + self.b(x[self.a(x)[:, 0].argsort()])), {"b"}),
        (lambda self, x: self.b(self.a(x)[x[:, 0].argsort()]), set()),
        (lambda self, x: self.b((y := self.a(x)) * (y > 0)), set()),
        (lambda self, x: self.b(self.a(x).max(0, keepdim=True).values), set()),
    ],
)
def test_rows_that_a_layer_has_picked_are_followed_until_they_are_put_back(frontend, forward, layers):
    assert found(*with_layers(forward), frontend, "choosing_layers") == layers
