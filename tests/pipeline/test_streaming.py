"""Block by block gives what the whole model gives, however the weights are kept."""

import copy
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import quant
from analyzer.passes.blocks import uncut
from quant import QuantplanError, progress
from quant.execution import shelf, weight_store
from quant.formats.packing import bytes_of
from quant.rounding import calibrator
from quant.sources.models.loading import load_model
from tests import zoo
from tests.runtime.support import run

GPTQ = {"skip": [], "weights": {"bits": 4, "rounding": "gptq"}, "activations": {"observer": "mse"}}


def texts(count=18):
    return [zoo.tokens(8 + index % 3, 2) for index in range(count)]


def t5():
    sizes = {"vocab_size": 100, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 2}
    import transformers

    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    return model, [{**batch, "decoder_input_ids": batch["input_ids"][:, :5]} for batch in texts()]


def resnet():
    import torchvision

    return torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10).eval()


def whole(model, plan, batches, monkeypatch):
    """Calibrated as one block, on the two thirds that `quantize` calibrates on."""
    prepared = quant.prepare(model, plan, batches[0])
    with monkeypatch.context() as patch:
        patch.setattr("quant.rounding.blockwise.find_blocks", lambda *_: uncut())
        quant.calibrate(prepared, [batch for index, batch in enumerate(batches) if index % 3 != 1])
    return prepared


@pytest.mark.parametrize(
    ("make", "recipe"),
    [
        (lambda: (zoo.gpt2()[0], texts()), "onnx-transformer"),
        (lambda: (zoo.bert()[0], texts()), GPTQ | {"matmuls": {"scores": {"bits": 8}}}),
        (lambda: (zoo.mixtral()[0], texts()), GPTQ),
        (t5, GPTQ),
        (
            lambda: (resnet(), list(torch.randn(7, 2, 3, 32, 32))),
            {"extends": "onnx-cnn", "weights": {"rounding": "nearest"}},
        ),
    ],
    ids=["decoder", "encoder", "experts", "encoder-decoder", "cnn"],
)
def test_blocks_give_what_the_whole_model_gives(make, recipe, tmp_path, monkeypatch, every_depth_is_aimed):
    model, batches = make()
    before, plan = copy.deepcopy(model.state_dict()), quant.make_plan(model, batches[0], recipe, "eager")
    monkeypatch.setattr(shelf, "MAX_BYTES_IN_MEMORY", 20_000)  # so that some activations wait on disk
    outcome = quant.quantize(model, batches, tmp_path / "out", plan=plan)
    expected = whole(model, plan, batches, monkeypatch)
    assert outcome.blocks > 3
    assert torch.equal(run(quant.load(tmp_path / "out", model, batches[0]), batches[1]), run(expected, batches[1]))
    assert outcome.evaluation.damage == pytest.approx(quant.evaluate(model, expected, batches[1::3]).damage, rel=1e-3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def written(model, batches, folder, **options):
    quant.quantize(model, batches, folder, GPTQ, example=batches[0], **options)
    return {name: bytes(bytes_of(each)) for name, each in load_file(folder / "quantized.safetensors").items()}


def test_shards_and_offloading_give_the_same_file_and_one_block_is_in_memory(tmp_path, monkeypatch):
    from accelerate import disk_offload

    model, batches = zoo.mixtral(num_hidden_layers=3)[0].bfloat16(), texts()
    model.save_pretrained(tmp_path / "model", max_shard_size="50kB")
    expected = written(load_model(str(tmp_path / "model")), batches, tmp_path / "memory")
    placed, present, place = [], [], weight_store.HollowStore._placed

    def counted(self, tensor):
        result = place(self, tensor)
        placed.append((StorageWeakRef(result.untyped_storage()), result.numel()))
        present.append(sum(count for storage, count in placed if not storage.expired()))
        return result

    monkeypatch.setattr(weight_store.HollowStore, "_placed", counted)
    assert written(str(tmp_path / "model"), batches, tmp_path / "shards") == expected
    assert max(present) < 1.1 * sum(each.numel() for each in model.model.layers[0].parameters())
    offloaded = disk_offload(load_model(str(tmp_path / "model")).model, tmp_path / "disk", "cpu")
    assert written(offloaded, batches, tmp_path / "offloaded") == expected


def test_an_interrupted_run_goes_on_where_it_stopped(tmp_path, monkeypatch):
    model, batches = zoo.llama()[0], texts()
    expected = written(model, batches, tmp_path / "whole")
    rounded, round_weights = [], calibrator.round_weights

    def counted(*arguments):
        rounded.append(1)
        if len(rounded) == 7:
            raise KeyboardInterrupt
        return round_weights(*arguments)

    monkeypatch.setattr(calibrator, "round_weights", counted)
    with pytest.raises(KeyboardInterrupt):
        written(model, batches, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(QuantplanError, match="nearest possible"):
        quant.quantize(model, batches, tmp_path / "out", size=1000)
    assert written(model, batches, tmp_path / "out") == expected
    assert len(rounded) == 10 + 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]


def test_batches_that_take_another_path_are_run_as_one_block(tmp_path, monkeypatch):
    def forward(self, x):
        for part in self.parts if len(x) > 4 else reversed(self.parts):
            x = part(x)
        return x

    model = zoo.Lambda(forward, parts=nn.ModuleList(nn.Linear(8, 8) for _ in range(6)))
    batches = [torch.randn(size, 8) for size in (8, 8, 3, 8)]
    plan = quant.make_plan(model, batches[0], GPTQ)
    with pytest.warns(UserWarning, match="run as one block"):
        quant.quantize(model, batches, tmp_path / "out", plan=plan)
    loaded = quant.load(tmp_path / "out", model, batches[0])
    assert torch.equal(run(loaded, batches[2]), run(whole(model, plan, batches, monkeypatch), batches[2]))


def test_hooks_that_a_model_adds_on_its_first_call_keep_working(tmp_path):
    body = zoo.llama(num_hidden_layers=3)[0].model

    def forward(self, ids):
        return self.head(self.body(ids, output_hidden_states=True, use_cache=False).hidden_states[-2])

    model, batches = zoo.Lambda(forward, body=body, head=nn.Linear(32, 8)), [each["input_ids"] for each in texts(3)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="quant")
        outcome = quant.quantize(model, batches, tmp_path / "out", GPTQ)
    assert outcome.blocks > 3
    assert outcome.evaluation.verdict == "kept"


def test_a_model_that_writes_to_its_weights_is_left_as_it_was(tmp_path):
    model = zoo.language("RwkvForCausalLM", rescale_every=1)[0]
    before = copy.deepcopy(model.state_dict())
    assert quant.quantize(model, texts(), tmp_path / "out", "w8a8").evaluation.verdict == "kept"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_one_command_picks_a_recipe_shows_progress_and_reports_to_scripts(cli, tmp_path, monkeypatch):
    import numpy as np

    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    np.savez("data.npz", np.random.default_rng(0).normal(size=(18, 3, 8, 8)))
    status, out, err = cli("quantize", "tests.zoo:residual", "--data", "data.npz", "-o", "out", "--json", "result.json")
    assert status == 0
    assert "Using the recipe int8, as" in err
    assert "Calibrating: " in err
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["size"] == (tmp_path / "out" / "quantized.safetensors").stat().st_size
    assert f"{result['evaluation']['figures']['KL']:.3g}" in out
    assert quant.load_plan("out/plan.yaml").totals.model_dump() == result["totals"]
    assert "KL" not in cli("quantize", "tests.zoo:residual", "--data", "data.npz", "-o", "out", "--no-check").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onyx"}, "Did you mean 'onnx'"),
        ({"base": "F16.gguf"}, "only for GGUF"),
        ({"metric": "f1"}, "no metric"),
        ({"size": "1GB", "max_kl": 1}, "exactly one goal"),
        ({"device": "abacus"}, "device 'abacus'"),
    ],
)
def test_mistakes_show_before_any_work(tmp_path, options, message):
    model, x = zoo.residual()
    model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(QuantplanError, match=message):
        quant.quantize(model, [x], tmp_path / "out", **options)
