"""The main paths give on a second device what they give on the CPU. It is a real GPU too, where there is one."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import quant
from tests import zoo
from tests.imitated_gpu import imitated_gpu
from tests.pipeline.formats import FORMATS, data_for, model_for, options_for
from tests.sources.support import with_tokenizer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GPTQ = {"skip": [], "weights": {"bits": 4, "rounding": "gptq"}, "activations": {"observer": "mse"}}


@pytest.fixture(params=["imitated", pytest.param("real", marks=needs_cuda)])
def same_on_both(request):
    """Holds the damage that a function gives on the device to what it gives on the CPU."""

    def compare(damage_on):
        # Both run in the imitation, whose code the analysis takes for the model's own.
        with imitated_gpu() if request.param == "imitated" else nullcontext() as gpu:
            expected, found = damage_on("cpu"), damage_on("cuda")
        assert gpu is None or gpu.products
        assert found == pytest.approx(expected, rel=0.01 if gpu else 0.3)

    return compare


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there: there + torch.ones(2),
        lambda there: there.numpy(),
        lambda there: there.normal_(generator=torch.Generator()),
        lambda there: torch.ones(2)[there.long()],
    ],
)
def test_the_imitation_refuses_what_cuda_refuses(mistake):
    with imitated_gpu(), pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        mistake(torch.ones(2).to("cuda")[:2] * 1)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_written_and_checked(same_on_both, tmp_path, format):
    model, batches = model_for(format), data_for(format)
    options = options_for(format, model, tmp_path)
    same_on_both(lambda device: quant.quantize(model, batches, **options, device=device).evaluation.damage)
    assert next(model.parameters()).device.type == "cpu"


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_that_the_user_keeps_on_the_device(same_on_both, tmp_path, format):
    model, batches = model_for(format), data_for(format)
    options = options_for(format, model, tmp_path)
    same_on_both(lambda device: quant.quantize(copy.deepcopy(model).to(device), batches, **options).evaluation.damage)


@pytest.mark.parametrize(
    "make", [zoo.residual, lambda: zoo.mixtral(experts_implementation="eager")], ids=["cnn", "experts"]
)
def test_tuning(same_on_both, make):
    model, example = make()
    batches = [zoo.tokens(8, 2) if isinstance(example, dict) else torch.randn(4, 3, 8, 8) for _ in range(6)]
    same_on_both(lambda at: quant.tune(model, batches, weight_bits=5, cache=False, device=at).measured.tuned.damage)


@pytest.mark.parametrize("name", ["iq2_xs", "iq1_s"])
def test_lattices(same_on_both, tmp_path, name):
    model, batches = torch.nn.Sequential(torch.nn.Linear(256, 16)).eval(), list(torch.randn(6, 64, 256))
    recipe = GPTQ | {"weights": {"format": name, "rounding": "gptq"}}
    same_on_both(lambda at: quant.quantize(model, batches, tmp_path / "out", recipe, device=at).evaluation.damage)


def test_a_model_on_disk_writes_its_own_text(same_on_both, tmp_path):
    with_tokenizer(tmp_path / "model", zoo.llama)
    run = partial(
        quant.quantize, str(tmp_path / "model"), None, tmp_path / "out", GPTQ, samples=4, length=8, cache=False
    )
    same_on_both(lambda device: run(device=device).evaluation.damage)


def test_the_steps_one_by_one(same_on_both, tmp_path):
    model, batches = zoo.residual()[0], list(torch.randn(4, 8, 3, 8, 8))

    def damage(device):
        prepared = quant.prepare(model, quant.make_plan(model, batches[0], GPTQ), batches[0]).to(device)
        quant.calibrate(prepared, batches[:2])
        quant.save(prepared, tmp_path / device)
        loaded = quant.load(tmp_path / device, copy.deepcopy(model).to(device), batches[0])
        return quant.evaluate(model, loaded, batches[2:]).damage

    same_on_both(damage)


@needs_cuda
def test_data_parallel_gives_what_one_device_gives():
    model, x = zoo.residual()[0], torch.randn(8, 3, 8, 8)
    prepared = quant.prepare(model, quant.make_plan(model, x, GPTQ), x).cuda()
    quant.calibrate(prepared, [x])
    torch.testing.assert_close(torch.nn.DataParallel(prepared)(x.cuda()), prepared(x.cuda()), rtol=0.01, atol=0.01)
