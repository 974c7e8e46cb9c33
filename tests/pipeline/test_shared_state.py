"""Whatever blocks share, running them one by one gives what the plain model gives."""

import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quant
from quant.execution import shared_state
from tests import zoo
from tests.marks import needs_plain_shared_keys
from tests.pipeline.test_streaming import GPTQ, texts, whole
from tests.runtime.support import run

pytestmark = pytest.mark.usefixtures("every_depth_is_aimed")

DEPTH = 6


def appends_to_a_list(step, x, shared):
    shared.outputs.append(step(x + sum(shared.outputs) / 8))
    return shared.outputs[-1]


def counts_in_a_dict(step, x, shared):
    shared.table["depth"] = shared.table.get("depth", 0) + 1
    return step(x) * shared.table["depth"] / 3


def sets_an_attribute(step, x, shared):
    result, shared.previous = step(x) + shared.previous / 2, x.sin()
    return result


def pushes_then_pops(step, x, shared):
    shared.table["depth"] = shared.table.get("depth", 0) + 1
    if shared.table["depth"] > DEPTH // 2:
        return step(x + shared.outputs.pop())
    shared.outputs.append(x)
    return step(x)


def adds_to_a_tensor(step, x, shared):
    return step(x) + shared.total.add_(x) / 4


def writes_to_its_input(step, x, shared):
    return x.add_(step(x.clone()))


def stack(use, state_of=lambda model, own: own):
    def block(self, x, shared):
        return use(lambda x: x + self.b(self.a(x).relu()), x, shared or state_of(model, None))

    def forward(self, x):
        x = self.stem(x)
        own = SimpleNamespace(outputs=[], table={}, previous=0, total=torch.zeros_like(x))
        shared = state_of(self, own)
        for each in self.blocks:
            x = each(x, shared if shared is own else None)
        return {"logits": self.head(x)}

    blocks = nn.ModuleList(zoo.Lambda(block, a=nn.Linear(32, 32), b=nn.Linear(32, 32)) for _ in range(DEPTH))
    model = zoo.Lambda(forward, stem=nn.Linear(32, 32), blocks=blocks, head=nn.Linear(32, 10)).eval()
    return model


def held_to_the_whole_model(model, batches, tmp_path, monkeypatch):
    plan = quant.make_plan(model, batches[0], GPTQ, "eager")
    outcome = quant.quantize(model, batches, tmp_path / "out", plan=plan)
    loaded = quant.load(tmp_path / "out", model, batches[0])
    assert torch.equal(run(loaded, batches[1]), run(whole(model, plan, batches, monkeypatch), batches[1]))
    assert outcome.evaluation.damage == pytest.approx(quant.evaluate(model, loaded, batches[1::3]).damage, rel=1e-3)
    return outcome


@pytest.mark.parametrize(
    "use",
    [appends_to_a_list, counts_in_a_dict, sets_an_attribute, pushes_then_pops, adds_to_a_tensor, writes_to_its_input],
)
def test_state_in_the_arguments_is_carried(use, tmp_path, monkeypatch):
    assert held_to_the_whole_model(stack(use), list(torch.randn(6, 8, 32)), tmp_path, monkeypatch).blocks > DEPTH


@pytest.mark.filterwarnings("ignore:.*run as one block")
@pytest.mark.parametrize("use", [appends_to_a_list, counts_in_a_dict, sets_an_attribute])
def test_state_in_a_closure_makes_one_block_whose_memory_is_stated(use, tmp_path, monkeypatch):
    latest = []

    def state_of(model, own):
        latest[:] = [SimpleNamespace(**vars(own))] if own else latest
        return latest[0]

    outcome = held_to_the_whole_model(stack(use, state_of), list(torch.randn(6, 8, 32)), tmp_path, monkeypatch)
    assert outcome.blocks < DEPTH
    assert re.search(r"one block, whose weights take 5[67]\.\d kB of memory", str(outcome))


@pytest.mark.filterwarnings("ignore:.*run as one block")
@pytest.mark.parametrize("writes_always", [False, True])
def test_hidden_state_that_matters_only_on_later_batches(writes_always, tmp_path, monkeypatch):
    latest = SimpleNamespace()

    def state_of(model, own):
        if own:
            latest.previous = 0
        return latest

    def use(step, x, shared):
        result = step(x) + (shared.previous if len(x) > 4 else 0)
        if writes_always or len(x) > 4:
            shared.previous = result
        return result

    batches = [torch.randn(size, 32) for size in (4, 8, 8, 8, 8, 8)]
    assert held_to_the_whole_model(stack(use, state_of), batches, tmp_path, monkeypatch).blocks == 1


def test_blocks_that_only_keep_notes_still_stream(tmp_path, monkeypatch):
    notes = []
    model = stack(lambda step, x, shared: notes.append(len(x)) or step(x))
    assert held_to_the_whole_model(model, list(torch.randn(6, 8, 32)), tmp_path, monkeypatch).blocks > DEPTH


@pytest.mark.filterwarnings("ignore:.*another path")
@pytest.mark.parametrize("output", ["out", "out.onnx"])
def test_a_running_buffer_is_no_damage_and_is_left_as_it_was(tmp_path, output):
    def forward(self, x):
        result = self.layer(x) + self.level
        self.level.add_(1)
        return result

    model = zoo.Lambda(forward, layer=nn.Linear(32, 3))
    model.register_buffer("level", torch.zeros(3))
    assert quant.quantize(model, list(torch.randn(6, 8, 32)), tmp_path / output).evaluation.errors["output"] < 0.03
    assert not model.level.any()


def test_the_proof_notices_a_driver_that_loses_state(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_state.Effects, "repeat", lambda self, arguments: [])
    with pytest.warns(UserWarning, match="another result than it does in the whole model"):
        outcome = held_to_the_whole_model(stack(counts_in_a_dict), list(torch.randn(6, 8, 32)), tmp_path, monkeypatch)
    assert outcome.blocks == 1


def test_a_result_that_only_later_batches_need_is_kept_for_them(tmp_path, monkeypatch):
    def forward(self, x):
        first = x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x)
        return {"logits": self.head(x + first if len(x) > 4 else x)}

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(DEPTH))
    model = zoo.Lambda(forward, blocks=blocks, head=nn.Linear(32, 10)).eval()
    batches = [torch.randn(size, 32) for size in (4, 8, 8, 8, 8, 8)]
    assert held_to_the_whole_model(model, batches, tmp_path, monkeypatch).blocks > DEPTH


SPARSE_ATTENTION = {
    "moe_intermediate_size": 16, "num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "n_group": 1, "topk_group": 1, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
    "v_head_dim": 8, "first_k_dense_replace": 1, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 4,
}  # fmt: skip
SHARED_KEYS = {
    "num_key_value_heads": 2, "head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 100,
    "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * (DEPTH // 2),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DeepseekV32ForCausalLM", SPARSE_ATTENTION),
        ("GlmMoeDsaForCausalLM", SPARSE_ATTENTION),
        ("GlmMoeDsaForCausalLM", SPARSE_ATTENTION | {"indexer_types": ["full", "shared"] * (DEPTH // 2)}),
        pytest.param("Gemma4ForCausalLM", SHARED_KEYS, marks=needs_plain_shared_keys),
    ],
    ids=["DeepSeek-V3.2", "GLM-5", "GLM-5 with shared indices", "Gemma 4"],
)
def test_decoders_that_share_tensors_stream_layer_by_layer(name, settings, tmp_path, monkeypatch):
    model, batches = zoo.language(name, num_hidden_layers=DEPTH, **settings)[0], texts(9)
    assert held_to_the_whole_model(model, batches, tmp_path, monkeypatch).blocks > DEPTH
    model.save_pretrained(tmp_path / "model")
    assert quant.quantize(str(tmp_path / "model"), batches, tmp_path / "named", GPTQ).blocks > DEPTH


def test_a_model_that_rewrites_its_weights_is_the_same_by_name_as_in_memory(tmp_path):
    model, batches = zoo.language("RwkvForCausalLM", rescale_every=1, num_hidden_layers=3)[0], texts()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    model.save_pretrained(tmp_path / "model")
    files = []
    for given in (model, str(tmp_path / "model")):
        assert quant.quantize(given, batches, tmp_path / "out", "w8a8").evaluation.verdict == "kept"
        files.append({name: each.clone() for name, each in load_file(tmp_path / "out/quantized.safetensors").items()})
    torch.testing.assert_close(*files, rtol=0, atol=0, equal_nan=True)


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def too_much_for_the_cpu(*_):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize("fail", [out_of_memory, too_much_for_the_cpu])
@pytest.mark.parametrize("when", ["capture", "calibration", "gradients"])
def test_running_out_of_memory_is_reported_as_that(fail, when, tmp_path):
    def forward(self, x):
        result = self.layers(x)
        if when == "capture" or (when == "calibration" and len(x) > 4):
            fail()
        if when == "gradients" and result.requires_grad:
            result.register_hook(fail)
        return result

    model = zoo.Lambda(forward, layers=nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))))
    batches = [torch.randn(size, 32) for size in (4, 8, 8, 8, 8, 8)]
    with pytest.raises(quant.QuantplanError, match=r"not enough memory.*--length"):
        quant.quantize(model, batches, tmp_path / "out", weight_bits=6, cache=False)
    assert not list(tmp_path.iterdir())
