import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from analyzer import QuantplanError, analyze, capture
from tests import zoo
from tests.zoo import Lambda

pytestmark = pytest.mark.parametrize("frontend", ["jit", "eager"])


def test_nodes_have_shapes_dtypes_scopes_and_lines(frontend):
    model, x = zoo.residual()
    graph = capture(model, x, frontend)
    graph.lint()
    stem = graph.find("convolution")[0]
    assert (stem.scope, stem.output.shape, stem.output.dtype) == ("stem", (1, 8, 8, 8), "float32")
    assert stem.args["weight"].name == "stem.weight"
    assert stem.args["input"] is graph.inputs[0]
    assert graph.module_of(stem, model) is model.stem
    file, line = stem.source.split(":")
    assert file == "zoo.py"
    with open(zoo.__file__) as source:
        assert "self.stem(x)" in source.readlines()[int(line) - 1]
    assert [node.op for node in graph][-2:] == ["mean", "linear"]
    assert "= relu(self=%1)" in str(graph)


def test_an_op_with_several_outputs_is_one_node(frontend):
    model = Lambda(lambda _, x: [*x.split([1, 3], 1), *x.max(1)])
    graph = capture(model, torch.randn(2, 4), frontend)
    assert [[(v.shape, v.dtype) for v in node.outputs] for node in graph] == [
        [((2, 1), "float32"), ((2, 3), "float32")],
        [((2,), "float32"), ((2,), "int64")],
    ]


class Restless(nn.Module):
    """Changes everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.embed = nn.Embedding(3, 4, max_norm=0.1)
        self.register_buffer("steps", torch.zeros(()))
        self.plain, self.log = torch.zeros(2), []

    def forward(self, x):
        self.steps += 1
        self.plain.add_(1)
        self.log.append(random.random() + np.random.rand())
        self.cache = x
        self.linear.weight.data.mul_(2)
        self.linear.bias.data = torch.ones(4)
        x.relu_()
        return F.dropout(self.linear(self.norm(x)), training=True) + self.embed(torch.tensor([0, 1]))


def test_capture_changes_nothing(frontend):
    model, x = Restless(), torch.randn(2, 4)
    model.linear.eval()
    before, x_before = copy.deepcopy(model), x.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy(), np.random.get_state()[2]
    capture(model, x, frontend)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()
    assert np.random.get_state()[2] == states[3]
    assert torch.equal(x, x_before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [True, True, False, True]
    assert (model.log, model.plain.tolist()) == ([], [0, 0])
    assert vars(model).keys() == vars(before).keys()
    model(x).sum().backward()
    assert model.linear.weight.grad is not None


def test_state_in_nested_objects_is_left_as_it_was(frontend):
    @dataclass(slots=True)
    class Cache:
        past: torch.Tensor | None
        totals: torch.Tensor
        counts: np.ndarray
        generator: torch.Generator

    def forward(s, x):
        s.cache.past = x
        s.cache.totals.add_(x)
        s.cache.counts[0] += 1
        s.history["calls"][0].append(torch.rand(1, generator=s.cache.generator))
        return x * len(s.child.calls)  # the same list, by another way

    cache, calls = Cache(None, torch.zeros(2), np.zeros(1), torch.Generator()), []
    model = Lambda(forward, cache=cache, history={"calls": (calls,)}, child=Lambda(None, calls=calls))
    graph = capture(model, torch.ones(2), frontend)
    assert graph.outputs[0].producer.args["other"] == 1
    assert (cache.past, cache.totals.tolist(), cache.counts.tolist(), calls) == (None, [0, 0], [0], [])
    assert torch.equal(cache.generator.get_state(), torch.Generator().get_state())


def test_a_large_cache_is_state_too(frontend):
    def forward(s, x):
        y = x.relu() + s.cache["keys"][:2]
        s.cache["keys"][:2] = x
        return s.linear(y)

    model = Lambda(forward, cache={"keys": torch.zeros(2**17)}, linear=nn.Linear(2, 2))
    graph = capture(model, torch.ones(2), frontend)
    assert (graph.state.modules, graph.writes_parameters) == ({""}, False)
    assert not model.cache["keys"].any()


def test_inverting_a_mask_is_no_write(frontend):
    mask = nn.Parameter(torch.tensor([True, False]), requires_grad=False)
    model = Lambda(lambda s, x: s.linear(x * ~s.mask), mask=mask, linear=nn.Linear(2, 2))
    assert not capture(model, torch.ones(2), frontend).writes_parameters


def test_an_offloaded_layer_is_found(frontend):
    accelerate = pytest.importorskip("accelerate")
    model, x = zoo.residual()
    expected = analyze(capture(model, x, frontend))
    output = model(x)
    accelerate.cpu_offload(model.b, "cpu")
    facts = analyze(capture(model, x))
    assert (facts.roles, facts.warnings) == (expected.roles, [])
    assert facts.input_range("b").single_sided
    assert model.b.weight.is_meta
    assert torch.equal(model(x), output)


def test_an_interrupt_leaves_the_model_as_it_was(frontend):
    def interrupted(self, x):
        raise KeyboardInterrupt

    model = Lambda(interrupted, linear=nn.Linear(2, 2))
    with pytest.raises(KeyboardInterrupt):
        capture(model, torch.ones(2), frontend)
    assert model.training
    assert "forward" not in vars(model.linear)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_the_example_takes_the_models_dtype(frontend):
    graph = capture(nn.Linear(4, 2).double(), torch.randn(1, 4), frontend)
    assert graph.inputs[0].dtype == graph.outputs[0].dtype == "float64"


def test_a_data_loader_is_an_example(frontend):
    loader = DataLoader(TensorDataset(torch.randn(6, 4), torch.arange(6)), batch_size=3, shuffle=True)
    state = torch.get_rng_state()
    assert capture(nn.Identity(), loader, frontend).inputs[0].shape == (3, 4)
    assert torch.equal(torch.get_rng_state(), state)
    assert capture(nn.Identity(), loader, frontend, to_inputs=lambda batch: batch[1]).inputs[0].shape == (3,)


def test_rnn_state_and_lists_are_inputs(frontend):
    state = torch.zeros(1, 1, 3), torch.zeros(1, 1, 3)
    graph = capture(nn.LSTM(4, 3), (torch.randn(5, 1, 4), state), frontend)
    assert [value.name for value in graph.inputs] == ["input", "hx.0", "hx.1"]
    assert len(graph.outputs) == 3


def test_one_tensor_given_twice_is_two_inputs(frontend):
    x = torch.randn(2)
    (node,) = capture(Lambda(lambda _, a, b: a - b), (x, x), frontend)
    assert len(node.inputs) == 2


def test_a_tokenizers_output_and_a_cache_go_in_and_out(frontend):
    from transformers import BatchEncoding

    model, inputs = zoo.llama()
    assert len(capture(model, BatchEncoding(inputs), frontend).outputs) == 5  # logits, and keys and values twice
    with torch.no_grad():
        cache = model(**inputs).past_key_values
    graph = capture(model, {"input_ids": torch.tensor([[7]]), "past_key_values": cache}, frontend)
    assert graph.outputs[1].shape[-2] == 9
    assert cache.get_seq_length() == 8


def test_outputs_may_be_any_object(frontend):
    @dataclass(slots=True)
    class Result:
        scores: torch.Tensor
        extra: dict

    model = Lambda(lambda _, x: Result(x.sin(), {"n": 2, "more": [None, x.cos()]}))
    assert [value.producer.op for value in capture(model, torch.ones(2), frontend).outputs] == ["sin", "cos"]


class Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        return x.clamp(min=0) * gain, x


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() - 1)


def test_autograd_functions_are_seen_through(frontend):
    model = Lambda(lambda s, x: s.b(Rectify.apply(s.a(x), 2.0)[0]), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    assert analyze(capture(model, torch.ones(1, 2), frontend)).input_range("b").low == 0


def test_numpy_inside_an_autograd_function_keeps_the_graph_whole(frontend):
    model = Lambda(lambda s, x: s.b(InNumpy.apply(s.a(x).relu())), a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    facts = analyze(capture(model, torch.ones(1, 2), frontend))
    assert facts.roles == {"a": ["first"], "b": ["last"]}
    assert not facts.input_range("b").single_sided


def test_fused_transformer_layers_show_their_linears(frontend):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    facts = analyze(capture(model, torch.randn(1, 3, 8), frontend))
    assert list(facts.layers) == ["self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_are_unwrapped(frontend, wrap):
    model, x = zoo.residual()
    assert list(analyze(capture(wrap(model), x, frontend)).layers) == ["stem", "a", "b", "side", "head"]


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.Linear(4, 2), torch.ones(1, 3), r"failed on the example \(1x3:float32\).*shapes cannot be multiplied"),
        (nn.Linear(4, 2), "text", "holds no tensor"),
        (nn.LazyLinear(2), torch.ones(1, 3), "Run it once"),
        (torch.relu, torch.ones(1), "must be a torch.nn.Module"),
    ],
)
def test_bad_input_names_the_cause(frontend, model, example, message):
    with pytest.raises(QuantplanError, match=message):
        capture(model, example, frontend)


def test_no_warning_reaches_the_user(frontend, recwarn):
    capture(Lambda(lambda _, x: x if x.sum() > 0 else -x), torch.ones(2), frontend)
    assert not recwarn.list


def test_a_higher_order_operator_is_refused_by_name(frontend):
    model = zoo.Lambda(lambda s, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    with pytest.raises(QuantplanError, match=r"uses torch\.cond"):
        capture(model, torch.ones(2), frontend)


def test_a_first_hook_buffer_or_child_that_the_run_adds_is_gone_afterwards(frontend):
    class Growing(nn.Linear):
        def forward(self, x):
            self.register_forward_pre_hook(lambda *_: None)
            self.register_buffer("seen", torch.ones(1))
            self.child = nn.ReLU()
            return super().forward(x)

    model = Growing(4, 4)
    capture(model, torch.ones(1, 4), frontend)
    assert not (model._forward_pre_hooks or model._buffers or model._modules)
