"""Each finding, with files that trigger it and files that do not."""

import pytest
import torch
from torch import nn

from quant import check, make_plan
from quant.plans.recipe import built_in_recipes
from quant.plans.specs import InputSpec, WeightSpec
from tests.backends.cases import INT8, bitsandbytes, compressor, findings, fms, plan_for, shared, torchao
from tests.zoo import Lambda

QKV = [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"]
GATE_UP = ["re:.*gate_proj", "re:.*up_proj"]
POST_NORM = "re:.*post_attention_layernorm"


def ignoring(*entries):
    return compressor(ignore=["lm_head", *entries])


def smoothquant(*mappings):
    return compressor({"SmoothQuantModifier": {"mappings": list(mappings)}})


def awq(*mappings):
    pairs = [{"smooth_layer": producer, "balance_layers": consumers} for consumers, producer in mappings]
    return compressor({"AWQModifier": {"mappings": pairs}})


def groups_of(size):
    return compressor(config_groups={"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": size}}})


def skipping(pattern):
    return {"rules": [{"match": pattern, "action": "skip"}]}


def through_transformers(config, **settings):
    return {"quant_method": "torchao", "quant_type": {"default": config}, **settings}


INT4 = {"_type": "Int4WeightOnlyConfig", "_data": {}}

# kind, model, file, and words that the finding must hold
MISTAKES = [
    ("no-match", "dense", ignoring("lm_haed"), "Did you mean 'lm_head'"),
    ("no-match", "dense", ignoring("down_proj"), r"Write 're:.*\.down_proj$'"),
    ("no-match", "dense", ignoring(".*mlp.*"), "starts with `re:`"),
    ("no-match", "dense", torchao({"_default": INT8, "lm_head": None, "re:down_proj": None}), "'re:down_proj'"),
    ("no-match", "dense", bitsandbytes("lm_head", "fc1"), "fc1"),
    ("no-match", "dense", through_transformers(INT8, modules_to_not_convert=["down_proj"]), r"Write '.*\.down_proj'"),
    ("no-match", "cnn", fms(qskip_layer_name=["stme"]), "'stem'"),
    ("no-match", "dense", skipping("blocks.*"), "'blocks.*' matches nothing"),
    ("no-match", "dense", {"rules": [{"tower": "pixels", "action": "skip"}]}, "pixels"),
    ("no-match", "dense", smoothquant([GATE_UP, "re:.*ln_2"]), "ln_2"),
    ("parent", "dense", ignoring("model.layers.0"), r"Write 're:model\.layers\.0\..*'"),
    ("parent", "dense", ignoring("re:.*mlp$"), r"Write 're:.*mlp\..*'"),
    ("parent", "dense", ignoring("LlamaMLP"), "model.layers.{0-1}.mlp.up_proj"),
    ("parent", "dense", torchao({"_default": INT8, "lm_head": None, "model.layers.0": None}), "layers.0.mlp"),
    ("parent", "dense", fms(qskip_layer_name=["model.layers.0.mlp"]), "Name each layer"),
    ("parent", "dense", skipping("model.layers.0"), "would be quantized"),
    ("overreach", "mixed", ignoring("re:.*mlp.gate"), "Write 're:.*mlp.gate$'"),
    ("overreach", "dense", ignoring("re:.*mlp.gate"), "model.layers.{0-1}.mlp.gate_proj"),
    ("overreach", "deep", ignoring("re:model.layers.1.*"), r"Write 're:model.layers.1\..*'"),
    ("overreach", "deep", ignoring(r"re:.*layers\.[01].*"), "model.layers.10."),
    ("overreach", "deep", bitsandbytes("lm_head", "model.layers.1."), "Write 'model.layers.1'"),
    ("overreach", "deep", torchao({"re:model.layers.1.*": None, "re:.*proj": INT8}), "model.layers.10."),
    ("overreach", "deep", compressor(scheme={"W8A8": ["Linear"], "FP8": ["re:model.layers.1"]}), "also quantizes"),
    ("overreach", "deep", fms(qlayer_name_pattern=["model.layers.1"]), "model.layers.10."),
    ("overreach", "deep", skipping("model.layers.1*"), "Write 'model.layers.1.*'"),
    ("overreach", "dense", ignoring("re:model.layers.1*"), "model.layers.0."),
    ("overreach", "phi3", bitsandbytes("lm_head", "v_proj"), "qkv_proj"),
    ("overreach", "phi3", ignoring("re:.*v_proj"), "qkv_proj"),
    ("overreach", "distilbert", bitsandbytes("classifier"), "Write 'classifier$'"),
    ("router", "experts", {"skip": ["embedding", "last"]}, "model.layers.{0-1}.mlp.gate"),
    ("router", "experts", torchao({"re:.*(gate|_proj)": INT8}), "mlp.gate"),
    ("head", "dense", bitsandbytes("down_proj"), "replaces the default"),
    ("head", "dense", compressor(ignore=[]), "lm_head"),
    ("head", "dense", INT8, "lm_head"),
    ("head", "dense", through_transformers(INT8, modules_to_not_convert=["down_proj"]), "lm_head"),
    ("head", "cnn", fms(q1stlastconv=True), "head"),
    ("tied", "tied", bitsandbytes("down_proj"), "model.embed_tokens"),
    ("tied", "tied", compressor(targets=["Linear", "Embedding"]), "tied to lm_head"),
    ("float", "gpt2", through_transformers(INT8), "100% of the weights"),
    ("float", "gpt2", compressor(), "passes over Conv1D"),
    ("float", "experts", bitsandbytes(), "passes over fused experts"),
    ("float", "dense", compressor(targets=["re:.*self_attn.*proj"]), "60% of the weights"),
    ("float", "dense", ignoring("re:.*"), "100%"),
    ("split", "dense", ignoring("re:.*v_proj"), "v_proj is float"),
    ("split", "dense", compressor(scheme={"W8A8": ["Linear"], "FP8": ["re:.*up_proj"]}), "up_proj is (FP8)"),
    ("split", "experts", ignoring("re:.*gate_proj"), "experts.gate_up_proj"),
    ("split", "bert", {"rules": [{"match": "*.0.*.key", "weights": {"bits": 4}}]}, "key is (int4"),
    ("group-size", "dense", compressor(scheme="W4A16"), "Use group size 32"),
    ("group-size", "dense", groups_of(64), "input width 32"),
    ("group-size", "dense", through_transformers(INT4), "Group size 128"),
    ("group-size", "dense", fms(qw_mode="maxperGp", qgroup=24), "Group size 24"),
    ("group-size", "dense", {"weights": {"group_size": 64}}, "q_proj"),
    ("smoothing", "gemma2", smoothquant(QKV, [GATE_UP, POST_NORM]), "Map them from model.layers.0.pre_feedforward"),
    ("smoothing", "gemma2", awq([GATE_UP, POST_NORM]), "pre_feedforward_layernorm"),
    ("smoothing", "gemma2", compressor({"SmoothQuantModifier": {}}), "a table of its own"),
    ("smoothing", "dense", smoothquant([["re:.*q_proj", "re:.*k_proj"], QKV[1]]), "also feeds model.layers.0.self"),
    ("smoothing", "experts", smoothquant([GATE_UP, POST_NORM]), "also feeds model.layers.0.mlp.gate,"),
    ("smoothing", "dense", awq([["re:.*down_proj"], "re:.*gate_proj"]), "from model.layers.0.mlp.up_proj"),
    ("smoothing", "dense", awq([["re:.*o_proj"], "re:.*q_proj"]), "q_proj"),
    ("smoothing", "bert", smoothquant([["re:.*intermediate.dense"], "re:.*attention.output.LayerNorm"]), "Remove"),
    ("smoothing", "nemotron", smoothquant(QKV), "1 + weight"),
    ("unsigned", "cnn", fms(qsinglesided_name=["a", "stem"]), "input of stem is not"),
    ("unsigned", "dense", fms(qsinglesided_name=["model.layers.0.mlp.down_proj"]), "down_proj"),
    ("refused", "dense", compressor(config_groups={"FP8": ["Linear"]}, scheme="W8A8"), "both"),
    ("refused", "dense", compressor(scheme="W4A61"), "no scheme W4A61"),
    ("refused", "dense", smoothquant([GATE_UP, "re:.*layernorm"]), "one producer"),
    ("refused", "dense", {"load_in_4bit": True, "load_in_8bit": True}, "exactly one"),
]

SOUND = [
    ("dense", compressor()),
    ("backbone", compressor(ignore=[])),
    ("dense", ignoring("re:.*down_proj", "model.embed_tokens", "re:.*norm")),
    ("dense", ignoring("re:.*mlp.*")),
    ("dense", ignoring("re:.*attn")),
    ("dense", ignoring("model.layers.0.mlp", r"re:model\.layers\.0\.mlp\..*")),
    ("dense", compressor(targets=["re:.*proj"], ignore=[])),
    ("dense", compressor(targets="re:.*(q|k|v|o|gate|up|down)_proj$")),
    ("dense", compressor(scheme={"W8A8": ["Linear"], "FP8": ["re:.*(gate|up)_proj"]})),
    ("dense", compressor(scheme=None, ignore=[], kv_cache_scheme={"type": "float"})),
    ("dense", groups_of(32)),
    ("dense", groups_of(-1)),
    ("dense", ignoring("re:model.layers.1.*")),  # there is no layer 10
    ("deep", ignoring(r"re:model\.layers\.1\..*", r"re:.*layers\.\d+\.mlp.*")),
    ("deep", ignoring("re:model.layers.1.*", "re:model.layers.10.*")),
    ("mixed", ignoring("re:.*mlp.gate$", "re:.*shared_expert_gate$")),
    ("mixed", ignoring("re:.*gate$", r"re:.*\.experts\..*")),
    ("dense", compressor({"SmoothQuantModifier": {"smoothing_strength": 0.8}})),
    ("dense", smoothquant(QKV, [GATE_UP, POST_NORM])),
    ("gemma2", smoothquant(QKV, [GATE_UP, "re:.*pre_feedforward_layernorm"])),
    ("experts", smoothquant([[*GATE_UP, "re:.*mlp.gate$"], POST_NORM])),
    ("dense", awq(QKV, [["re:.*o_proj"], "re:.*v_proj"], [["re:.*down_proj"], "re:.*up_proj"])),
    ("experts", awq([["re:.*down_proj"], "re:.*up_proj"])),
    ("phi3", awq([["re:.*o_proj"], "re:.*qkv_proj"], [["re:.*down_proj"], "re:.*gate_up_proj"])),
    ("tied", bitsandbytes()),
    ("gpt2", bitsandbytes()),
    ("deep", bitsandbytes("lm_head", "model.layers.1", "down_proj")),
    ("phi3", bitsandbytes("lm_head", "qkv_proj")),
    ("experts", bitsandbytes("lm_head", "experts")),
    ("dense", through_transformers(INT8)),
    ("dense", through_transformers(INT4 | {"_data": {"group_size": 32}})),
    ("dense", torchao({"_default": INT8, "lm_head.weight": None})),
    ("cnn", fms(qsinglesided_name=["a", "b"])),
    ("bert", fms()),
    ("deep", skipping("model.layers.1.*")),
    ("dense", {"extends": "w4a16", "weights": {"group_size": 32}}),
]


@pytest.mark.parametrize(("kind", "name", "file", "words"), MISTAKES)
def test_finds(kind, name, file, words):
    assert words in "\n".join(str(finding) for finding in findings(name, file) if finding.kind == kind)


@pytest.mark.parametrize(("name", "file"), SOUND)
def test_passes(name, file):
    assert findings(name, file) == []


@pytest.mark.parametrize("name", ["dense", "tied", "gpt2", "mixed", "t5", "cnn"])
def test_our_recipes_and_plans_pass(name):
    for recipe in built_in_recipes():
        assert findings(name, recipe) == [], recipe
    assert findings(name, plan_for(name, "int8-attention")) == []
    assert findings(name, plan_for(name, "w4a16")) == []


def test_mistakes_in_an_edited_plan():
    plan = plan_for("gemma2", "int8-attention")
    block = "model.layers.0"
    plan.layers["gone"] = plan.layers[f"{block}.mlp.up_proj"]
    plan.layers["lm_head"] = plan.layers[f"{block}.mlp.up_proj"]
    plan.layers[f"{block}.self_attn.k_proj"].action = "skip"
    plan.layers[f"{block}.self_attn.o_proj"].weight = WeightSpec(group_size=128)
    plan.layers[f"{block}.mlp.down_proj"].input = InputSpec(signed=False)
    next(iter(plan.matmuls.values())).right.input = InputSpec(signed=False)
    next(pair for pair in plan.smoothing if "pre_feed" in pair.producer).producer = f"{block}.post_attention_layernorm"
    kinds = [finding.kind for finding in findings("gemma2", plan)]
    assert kinds == ["no-match", "tied", "split", "group-size", "smoothing", "unsigned", "unsigned"]


def test_a_plan_is_stale_once_the_activation_changes():
    def network(activation):
        return nn.Sequential(nn.Linear(4, 4), activation, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))

    example = torch.randn(1, 4)
    plan = make_plan(network(nn.Softplus()), example)
    assert check(network(nn.ReLU()), example, plan) == []
    assert [(each.kind, each.layers) for each in check(network(nn.GELU()), example, plan)] == [("unsigned", ("2",))]


def test_a_router_is_known_by_data_flow_and_not_by_name():
    def forward(m, x):
        x = m.stem(x)
        choice = m.pick(x).argmax(-1)
        return m.out(sum(expert(x) * (choice == index)[:, None] for index, expert in enumerate(m.bank)))

    parts = {name: nn.Linear(8, 8) for name in ("stem", "out")}
    model = Lambda(forward, pick=nn.Linear(8, 3), bank=nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), **parts)
    example = torch.randn(16, 8)
    assert [(each.kind, each.layers) for each in check(model, example, bitsandbytes("out"))] == [("router", ("pick",))]
    assert check(model, example, bitsandbytes("out", "pick")) == []


def test_our_files_are_judged_after_their_transforms():
    recipe = {"transforms": ["merge_linears"]}
    assert check(*shared("dense"), recipe) == check(*shared("dense"), plan_for("dense", recipe)) == []


def test_works_without_weights():
    model, example = shared("gemma2")
    with torch.device("meta"):
        empty = type(model)(model.config)
    (finding,) = check(empty, example, smoothquant([GATE_UP, POST_NORM]))
    assert "pre_feedforward_layernorm" in finding.fix
