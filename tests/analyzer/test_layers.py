import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from analyzer import analyze, capture
from tests import zoo
from tests.zoo import Lambda

pytestmark = [pytest.mark.parametrize("frontend", ["jit", "eager"]), pytest.mark.filterwarnings("ignore")]


def counted_macs(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // 2


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


@pytest.mark.parametrize(
    ("make", "shape", "kind", "channels"),
    [
        (lambda: nn.Conv1d(4, 6, 3, padding="same"), (2, 4, 9), "conv", 6),
        (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect"), (2, 4, 9, 9), "conv", 6),
        (lambda: nn.Conv2d(4, 6, 3), (4, 9, 9), "conv", 6),
        (lambda: nn.Conv3d(4, 6, 2), (1, 4, 3, 3, 3), "conv", 6),
        (lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2), (1, 4, 5, 5), "conv_transpose", 6),
        (lambda: nn.Linear(4, 6), (2, 3, 4), "linear", 6),
        (lambda: nn.utils.weight_norm(nn.Conv1d(4, 6, 3)), (1, 4, 9), "conv", 6),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 6)), (1, 4), "linear", 6),
    ],
)
def test_modules(frontend, make, shape, kind, channels):
    model, x = nn.Sequential(make()), torch.randn(shape)
    (layer,) = analyze(capture(model, x, frontend)).layers.values()
    assert (layer.name, layer.kind, layer.channels, layer.params) == ("0", kind, channels, model[0].weight.numel())
    assert layer.macs == counted_macs(model, x)


@pytest.mark.parametrize(
    ("function", "shape", "summed"),
    [
        (lambda s, x: x @ s.w, (4, 6), (0,)),
        (lambda s, x: x @ s.w.T, (6, 4), (1,)),
        (lambda s, x: s.w @ x.t(), (6, 4), (1,)),
        (lambda s, x: torch.addmm(torch.zeros(6), x, s.w), (4, 6), (0,)),
        (lambda s, x: torch.einsum("bi,oi->bo", x, s.w), (6, 4), (1,)),
        (lambda s, x: torch.einsum("...i,hio->...ho", x, s.w), (2, 4, 3), (1,)),
        (lambda s, x: torch.tensordot(x, s.w, dims=([1], [1])), (6, 4), (1,)),
        (lambda s, x: F.linear(x, s.w.double().float() * 2), (6, 4), (1,)),
        (lambda s, x: F.linear(x, s.w.squeeze(-1)), (6, 4, 1), (1,)),
        (lambda s, x: torch.bmm(x[None], s.w.unsqueeze(0).permute(0, 2, 1)), (6, 4), (1,)),
    ],
)
def test_a_linear_in_any_spelling(frontend, function, shape, summed):
    model, x = Lambda(function, w=weight(*shape)), torch.randn(3, 4)
    (layer,) = analyze(capture(model, x, frontend)).layers.values()
    assert (layer.name, layer.kind, layer.summed_axes, layer.macs) == ("w", "linear", summed, 3 * 4 * 6)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_is_one_layer(frontend, cls):
    model = nn.Sequential(cls(4, 3, num_layers=2, bidirectional=True))
    (layer,) = analyze(capture(model, torch.randn(5, 2, 4), frontend)).layers.values()
    params = sum(p.numel() for p in model.parameters() if p.dim() == 2)
    assert (layer.name, layer.kind, layer.params, layer.macs) == ("0", "rnn", params, 10 * params)


def test_weights_that_a_parent_reads(frontend):
    parts = {"q": nn.Linear(4, 4), "k": nn.Linear(4, 2)}
    model = Lambda(lambda s, x: F.linear(x, torch.cat([s.q.weight, s.k.weight])), **parts)
    facts = analyze(capture(model, torch.randn(1, 4), frontend))
    assert facts.with_role("direct") == ["q", "k"]
    assert [layer.macs for layer in facts.layers.values()] == [16, 8]


def test_state_space_convolutions(frontend):
    # Older tracers fail on this model.
    facts = analyze(capture(*zoo.language("MambaForCausalLM", num_hidden_layers=1), frontend.replace("jit", "auto")))
    assert facts.with_role("depthwise") == ["backbone.layers.0.mixer.conv1d"]
    assert "backbone.layers.0.mixer.dt_proj" in facts.layers


def test_tied_layers_keep_their_own_names(frontend):
    facts = analyze(capture(*zoo.gpt2(), frontend))
    assert facts.ties == {"transformer.wte": ["lm_head"], "lm_head": ["transformer.wte"]}


def test_an_embedding_used_as_the_head_is_two_layers(frontend):
    model = Lambda(lambda s, ids: s.embed(ids) @ s.embed.weight.T, embed=nn.Embedding(9, 4))
    facts = analyze(capture(model, torch.tensor([[1, 2]]), frontend))
    assert facts.roles == {"embed": ["embedding", "tied"], "embed.weight": ["last", "tied", "direct"]}


def test_products_of_two_activations(frontend):
    fused, plain = (analyze(capture(*zoo.llama(attn_implementation=name), frontend)) for name in ("sdpa", "eager"))
    for facts in (fused, plain):
        assert [(p.role, p.macs) for p in facts.products.values()] == [("scores", 2048), ("context", 2048)] * 2
        left, right = facts.operand_ranges(list(facts.products)[1])
        assert (left.low, left.high, right.single_sided) == (0, 1, False)


def test_groups_that_read_one_tensor(frontend):
    groups = analyze(capture(*zoo.llama(num_hidden_layers=1), frontend)).shared_inputs
    assert [[name.rpartition(".")[2] for name in group] for group in groups] == [
        ["q_proj", "k_proj", "v_proj"],
        ["gate_proj", "up_proj"],
    ]


@pytest.mark.parametrize("cell", [nn.LSTMCell(4, 3), nn.GRUCell(4, 3, bias=False), nn.RNNCell(4, 3, True, "relu")])
def test_a_recurrent_cell_is_one_layer(frontend, cell):
    model = Lambda(lambda s, x: s.cell(x, s.cell(x)), cell=cell)
    (layer,) = analyze(capture(model, torch.randn(2, 4), frontend)).layers.values()
    params = cell.weight_ih.numel() + cell.weight_hh.numel()
    assert (layer.name, layer.kind, layer.params, layer.macs) == ("cell", "rnn", params, 4 * params)


@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_that_renormalises_its_rows(frontend, cls):
    model = nn.Sequential(cls(9, 4, max_norm=1.0), nn.Linear(4, 4))
    facts = analyze(capture(model, torch.randint(9, (2, 3)), frontend))
    assert (facts.with_role("embedding"), facts.with_role("first")) == (["0"], [])
