"""The expected roles are model-labelled."""

import re
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from analyzer import analyze, capture
from tests import zoo
from tests.zoo import Lambda

pytestmark = pytest.mark.parametrize("frontend", ["jit", "eager"])


def convs(names):
    return {name: nn.Conv2d(4, 4, 1) for name in names.split()}


def linears(names):
    return {name: nn.Linear(4, 4) for name in names.split()}


def named(facts, pattern):
    found = [name for name in facts.layers if re.fullmatch(pattern, name)]
    assert found
    return found


@pytest.mark.parametrize(
    ("block", "shortcuts"),
    [
        (lambda s, x, m: s.b(s.a(x)) + s.c(x), ["c"]),
        (lambda s, x, m: s.c(F.avg_pool2d(x, 1)).add_(s.b(s.a(x.relu()))), ["c"]),
        (lambda s, x, m: s.b(s.a(x) * (k := m.sigmoid())) * k + s.c(x) * k, ["c"]),
        (lambda s, x, m: x + s.c(x) + s.b(s.a(x)), ["c"]),
        (lambda s, x, m: s.a(x) + s.c(x), []),
        (lambda s, x, m: s.b(s.a(x)) + x, []),
        (lambda s, x, m: s.b(s.a(x)) * s.c(x), []),
        (lambda s, x, m: s.b(s.a(x)) + s.c(m), []),
        (lambda s, x, m: s.b(s.a(x)) + s.c(torch.zeros_like(x).type_as(x)), []),
    ],
)
def test_shortcuts(frontend, block, shortcuts):
    model = Lambda(lambda s, x, m: block(s, s.stem(x), m), **convs("stem a b c"))
    assert analyze(capture(model, tuple(torch.randn(2, 1, 4, 3, 3)), frontend)).with_role("shortcut") == shortcuts


@pytest.mark.parametrize(
    ("outputs", "rank", "between", "shortcuts"),
    [(32, 2, nn.Identity(), []), (32, 2, nn.ReLU(), []), (4, 8, nn.Identity(), []), (32, 24, nn.ReLU(), ["base"])],
)
def test_a_layer_beside_an_adapter_is_no_shortcut(frontend, outputs, rank, between, shortcuts):
    branch = nn.Sequential(nn.Linear(32, rank), between, nn.Linear(rank, outputs))
    model = Lambda(lambda s, x: s.base(x) + 2 * s.branch(x), base=nn.Linear(32, outputs), branch=branch)
    assert analyze(capture(model, torch.randn(3, 32), frontend)).with_role("shortcut") == shortcuts


@pytest.mark.parametrize("shape", [(2, 5, 4), (2, 1, 4)])
def test_the_projection_of_a_time_step_is_no_shortcut(frontend, shape):
    def block(s, x, time):
        return s.skip(x) + s.b((s.a(x) + s.project(time)[:, None]).relu())

    def forward(s, x, step):
        x, time = s.stem(x), s.embed(step).relu()
        for each in s.blocks:
            x = each(x, time)
        return x

    blocks = nn.ModuleList(Lambda(block, **linears("a b skip project")) for _ in range(3))
    model = Lambda(forward, blocks=blocks, stem=nn.Linear(4, 4), embed=nn.Linear(1, 4))
    facts = analyze(capture(model, (torch.randn(shape), torch.rand(2, 1)), frontend))
    assert facts.with_role("shortcut") == named(facts, r".*\.skip")


def test_first_and_last_whatever_else_is_returned(frontend):
    def forward(s, x, y):
        features = s.mid(s.left(x) + s.right(y.type_as(x)))
        s.dropped(head := s.head(features))
        return {"features": features, "head": head}

    model = Lambda(forward, **linears("left right mid head dropped"))
    facts = analyze(capture(model, (torch.ones(4), torch.ones(4)), frontend))
    assert [facts.with_role(role) for role in ("first", "last", "unused")] == [["left", "right"], ["head"], ["dropped"]]


def test_depthwise(frontend):
    model = nn.Sequential(nn.Conv1d(1, 4, 1), nn.Conv1d(4, 8, 1, groups=4), nn.Conv1d(8, 8, 1, groups=4))
    assert analyze(capture(model, torch.ones(1, 1, 3), frontend)).with_role("depthwise") == ["1"]


def test_a_detector(frontend):
    facts = analyze(capture(*zoo.detector(rpn_post_nms_top_n_test=8), frontend))
    assert facts.with_role("fpn") == named(facts, r"backbone\.fpn\..*")
    assert facts.with_role("rpn") == named(facts, r"rpn\..*")
    assert facts.with_role("shortcut") == named(facts, r".*downsample\.0")
    assert facts.with_role("last") == named(facts, r".*box_predictor.*")
    assert facts.with_role("router") == []


def test_a_pyramid_on_its_own(frontend):
    from torchvision.ops import FeaturePyramidNetwork

    levels = OrderedDict((str(side), torch.randn(1, 4, side, side)) for side in (8, 4, 2))
    facts = analyze(capture(FeaturePyramidNetwork([4, 4, 4], 4), (levels,), frontend))
    assert facts.with_role("fpn") == list(facts.layers)


def test_a_pyramid_by_concatenation_and_its_decoding(frontend):
    facts = analyze(capture(*zoo.one_stage_detector(), frontend))
    assert facts.with_role("fpn") == named(facts, r"neck\..*")
    assert facts.with_role("decoding") == ["decode"]
    assert facts.with_role("last") == named(facts, r"(boxes|scores)\.\d\.1|decode")


@pytest.mark.parametrize(
    ("forward", "outputs"),
    [(lambda s, x: s.b(s.a(x).softmax(0)), 1), (lambda s, x: s.b(s.a(x).softmax(1)), 4), (lambda s, x: s.b(s.a(x)), 1)],
)
def test_not_every_weighted_sum_is_decoding(frontend, forward, outputs):
    model = Lambda(forward, a=nn.Linear(4, 4), b=nn.Linear(4, outputs, bias=False))
    facts = analyze(capture(model, torch.randn(3, 4), frontend))
    assert facts.roles == {"a": ["first"], "b": ["last"]}


def up(x):
    return F.interpolate(x, scale_factor=2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.c((y := s.a(x)) + up(s.b(F.max_pool2d(y, 2)))),  # a skip connection
        lambda s, x: up(s.c(x)) + s.b(s.a(up(x))),  # a generator's residual block
        lambda s, x: s.c(up(x)) + up(s.b(s.a(x))),
        lambda s, x: up(s.c(x)) + up(s.b(s.a(x))),
        lambda s, x: s.c(s.wide(torch.cat([y := s.a(x), up(s.b(F.max_pool2d(y, 2)))], 1))),  # a U-Net
        lambda s, x: (s.c(s.wide(torch.cat([y := s.a(x), up(s.b(F.max_pool2d(y, 2)))], 1))), y),  # pooled context
    ],
)
def test_not_every_resize_and_join_is_a_pyramid(frontend, forward):
    model = Lambda(forward, wide=nn.Conv2d(8, 4, 1), **convs("a b c"))
    assert analyze(capture(model, torch.ones(1, 4, 4, 4), frontend)).with_role("fpn") == []


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_fused_experts(frontend, implementation):
    facts = analyze(capture(*zoo.mixtral(experts_implementation=implementation), frontend))
    assert facts.with_role("router") == named(facts, r".*\.gate")
    experts = [facts.layers[name] for name in facts.with_role("expert")]
    # 8 tokens meet 2 experts each.
    assert [(e.kind, e.widths, e.macs) for e in experts] == [
        ("experts", [32], 16 * 32 * 128),
        ("experts", [64], 16 * 64 * 32),
    ] * 2


def test_the_gate_of_a_shared_expert(frontend):
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_key_value_heads": 2}
    facts = analyze(capture(*zoo.language("Qwen2MoeForCausalLM", num_experts=8, **sizes), frontend))
    assert facts.with_role("expert_gate") == named(facts, ".*shared_expert_gate")


def sparse(s, x):
    choice, out = s.chooser(x).argmax(-1), torch.zeros_like(x)
    for index, expert in enumerate(s.bank):
        if (mask := choice == index).any():
            out[mask] = expert(x[mask])
    return out


def dense(s, x):
    weights, index = s.chooser(x).softmax(-1).topk(2)
    gates = torch.zeros(len(x), 5).scatter(1, index, weights)
    return sum(gates[:, i, None] * expert(x) for i, expert in enumerate(s.bank))


def in_python(s, x):
    return s.bank[s.chooser(x).mean(0).argmax().item()](x)


@pytest.mark.parametrize(("mix", "reached"), [(sparse, 1), (dense, 5), (in_python, 1)])
def test_a_list_of_experts(frontend, mix, reached):
    bank = nn.ModuleList(
        Lambda(lambda s, x: s.down(s.gate(x).relu() * s.up(x).relu()), **linears("gate up down")) for _ in range(5)
    )
    model = Lambda(lambda s, x: s.head(mix(s, s.stem(x))), bank=bank, chooser=nn.Linear(4, 5), **linears("stem head"))
    facts = analyze(capture(model, torch.randn(1, 4), frontend))
    assert facts.with_role("router") == ["chooser"]
    assert sorted(facts.with_role("expert")) == sorted(
        name for name in dict(model.named_modules()) if name.count(".") == 2
    )
    assert len(facts.inferred) == 3 * (5 - reached)
    assert all(facts.input_range(f"bank.{i}.down").single_sided for i in range(5))
    assert facts.with_role("last") == ["head"]
    assert not any("never ran" in warning for warning in facts.warnings)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.b(x[s.a(x).max(-1).values.topk(2).indices]),  # keeps the best tokens
        lambda s, x: (s.a(x).argmax(-1), s.b(x)),  # a prediction
        lambda s, x: s.b(s.embed(s.a(x).argmax(-1))),  # greedy decoding
    ],
)
def test_not_every_choice_is_a_router(frontend, forward):
    model = Lambda(forward, embed=nn.Embedding(4, 4), **linears("a b"))
    assert analyze(capture(model, torch.randn(4, 4), frontend)).with_role("router") == []


def test_towers(frontend):
    def forward(s, image, ids, mask):
        return s.joint(s.eye(image) + s.words(s.embed(ids)) * mask)

    model = Lambda(forward, embed=nn.Embedding(3, 4), **linears("eye words joint"))
    example = torch.ones(1, 4), torch.tensor([1]), torch.tensor([1])
    assert analyze(capture(model, example, frontend)).towers == {"eye": "input_0", "words": "input_1"}
    assert analyze(capture(*zoo.bert(), frontend)).towers == {}


def rename(module):
    """Every submodule gets a meaningless name. The old attribute still finds it."""
    children = module._modules
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        renamed = children  # these look their children up by key
    else:
        renamed = {f"m{index}": child for index, child in enumerate(children.values())}
        vars(module).update(children, _modules=renamed)
    for child in filter(lambda child: child is not None, renamed.values()):
        rename(child)


@pytest.mark.parametrize("make", [zoo.vision, zoo.mixtral, zoo.gpt2, lambda: zoo.detector(rpn_post_nms_top_n_test=8)])
def test_renaming_changes_no_role(frontend, make):
    model, example = make()
    before = analyze(capture(model, example, frontend)).roles
    rename(model)
    after = analyze(capture(model, example, frontend)).roles
    assert not before.keys() & after.keys()
    assert list(after.values()) == list(before.values())
