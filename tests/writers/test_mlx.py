"""mlx-lm loads our folders, and gives the prepared model's logits."""

import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import quant
from quant import QuantplanError
from quant.writers import hub_folder
from quant.writers.mlx import runtime
from tests import multimodal, zoo
from tests.backends.cases import relative_error
from tests.marks import needs_current_loader
from tests.writers import served
from tests.writers.on_mlx import FAMILIES, UNUSUAL, build, errors, mlx_logits, needs_mlx, windows

pytestmark = [needs_mlx, needs_current_loader]

NEAREST = {"extends": "mlx", "weights": {"rounding": "nearest"}}
CLOSE = 3e-4  # the two differ in a GELU or a softmax by this much in float too


@pytest.fixture
def without_mlx(monkeypatch):
    monkeypatch.setattr(runtime, "is_installed", lambda: False)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_that_was_written_without_mlx_gives_the_prepared_models_logits(family, tmp_path, without_mlx):
    on_mlx, in_float, outcome = errors(build(family), tmp_path)
    assert on_mlx < CLOSE and in_float > 0.01
    assert outcome.checked_by.startswith("decoding") and any("not installed" in each for each in outcome.warnings)
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == family  # the tokenizer's loader reads it


@pytest.mark.parametrize("family", [*UNUSUAL, "llama", "qwen3_next"])
def test_mlx_lm_is_asked_where_the_weights_go_and_runs_the_check(family, tmp_path):
    on_mlx, in_float, outcome = errors(build(family), tmp_path)
    assert on_mlx < CLOSE and in_float > 0.01
    assert outcome.checked_by.startswith("running the folder on mlx-lm")
    floats = [layer for layer in outcome.plan.layers.values() if not layer.quantized]
    is_rescaled = any("drops or changes" in each for each in outcome.plan.warnings)
    assert is_rescaled == (family == "falcon_h1")
    assert is_rescaled or all(layer.kind == "conv" or {"router", "expert_gate"} & {*layer.roles} for layer in floats)


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe"])
def test_decoding_finds_what_mlx_lm_finds_in_the_same_folder(family, tmp_path, monkeypatch):
    model, batches = build(family), windows(4)
    ran = quant.quantize(model, batches, tmp_path / "ran", "mlx", cache=False)
    monkeypatch.setattr(runtime, "is_installed", lambda: False)
    decoded = quant.quantize(model, batches, tmp_path / "decoded", "mlx", cache=False)
    assert decoded.evaluation.damage == pytest.approx(ran.evaluation.damage, rel=1e-3)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "ran" / name).read_bytes() == (tmp_path / "decoded" / name).read_bytes()


def test_writing_imports_no_mlx_where_there_is_none(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mlx")] + ["mlx", "mlx_lm"]:
        monkeypatch.setitem(sys.modules, name, None)
    outcome = quant.quantize(build("llama"), windows(2), tmp_path, NEAREST, cache=False)
    assert outcome.format == "mlx" and outcome.checked_by.endswith("mlx-lm is not installed")


def test_a_folder_is_tuned_to_a_size_from_disk_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_folder, "SHARD_BYTES", 100_000)
    model, folder, size = build("qwen2_moe").to(torch.bfloat16), tmp_path / "mlx", 260_000
    model.save_pretrained(tmp_path / "float")
    outcome = quant.quantize(str(tmp_path / "float"), windows(8), folder, format="mlx", size=size, cache=False)
    shards = list(folder.glob("*.safetensors"))
    assert len(shards) > 1 and 0.97 * size < outcome.size == sum(each.stat().st_size for each in shards) <= size
    assert len({layer.weight.bits for layer in outcome.plan.layers.values() if layer.quantized}) > 2
    assert {each.dtype for shard in shards for each in load_file(shard).values()} == {torch.uint32, torch.bfloat16}
    assert outcome.checked_by.startswith("running") and outcome.evaluation.damage < 0.2
    assert str(tmp_path) not in (folder / "config.json").read_text()
    assert "library_name: mlx" in (folder / "README.md").read_text()


def test_a_size_with_room_for_float_gives_a_float_folder(tmp_path):
    outcome = quant.quantize(build("llama"), windows(6), tmp_path, format="mlx", size="1GB", cache=False)
    assert outcome.checked_by.startswith("running") and outcome.evaluation.damage < 1e-6


def test_the_config_names_each_exception_by_its_path_in_mlx_lm(tmp_path, without_mlx):
    recipe = NEAREST | {"rules": [{"match": "*.1.*.down_proj", "weights": {"bits": 6, "group_size": 32}}]}
    quant.quantize(build("mixtral"), windows(), tmp_path, recipe, check=False)
    exception = {"model.layers.1.block_sparse_moe.switch_mlp.down_proj": {"group_size": 32, "bits": 6}}
    assert config_in(tmp_path)["quantization"] == {"group_size": 64, "bits": 4, "mode": "affine", **exception}


def test_the_published_config_is_kept_but_for_what_was_changed_since(tmp_path):
    build("llama").save_pretrained(tmp_path / "float")
    published = config_in(tmp_path / "float") | {"only_for_mlx": 3, "rope_theta": 70.0, "_name_or_path": "/home/me"}
    del published["rope_parameters"]
    (tmp_path / "float" / "config.json").write_text(json.dumps(published))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    model.resize_token_embeddings(192, mean_resizing=False)
    assert errors(model, tmp_path / "mlx")[0] < CLOSE
    written = config_in(tmp_path / "mlx")
    assert (written["only_for_mlx"], written["rope_theta"], written["vocab_size"]) == (3, 70.0, 192)
    assert "_name_or_path" not in written


def test_a_checkpoint_without_its_prefix_is_followed_without_mlx(tmp_path, without_mlx):
    model, [batch] = build("gpt2"), windows()
    model.transformer.save_pretrained(tmp_path / "float")
    model.config.architectures = ["GPT2LMHeadModel"]
    model.config.save_pretrained(tmp_path / "float")
    outcome = quant.quantize(str(tmp_path / "float"), [batch], tmp_path / "mlx", NEAREST, cache=False)
    expected = quant.prepare(model, outcome.plan, batch)(**batch).logits
    assert relative_error(mlx_logits(tmp_path / "mlx", batch), expected) < CLOSE


def test_of_a_model_that_reads_images_the_language_model_is_quantized(tmp_path):
    multimodal.save("qwen3_5", tmp_path / "float")
    outcome = quant.quantize(str(tmp_path / "float"), windows(2), tmp_path / "mlx", NEAREST, cache=False)
    assert outcome.checked_by.startswith("running") and outcome.evaluation.verdict == "kept", outcome.warnings
    assert all(
        layer.quantized == ("vis" not in name and "projector" not in name)
        for name, layer in outcome.plan.layers.items()
        if layer.kind == "linear"
    )


def test_a_model_that_mlx_lm_lacks_is_refused_before_any_work(tmp_path):
    model, example = zoo.language("BloomForCausalLM")
    with pytest.raises(QuantplanError, match=r"cannot load a BloomForCausalLM like this one,.*not supported"):
        quant.quantize(model, [example], tmp_path / "mlx", format="mlx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_fast", [True, False])
def test_where_mlx_lm_runs_another_model_the_check_blames_it(is_fast, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "affordable_tokens", lambda parameters: 10_000 * is_fast)
    recipe = {"extends": "mlx", "weights": {"bits": 8, "rounding": "nearest"}}
    for activation in ("silu", "tanh"):  # mlx-lm's has SiLU, whatever the config says
        model = build("llama", hidden_act=activation, initializer_range=0.2)
        outcome = quant.quantize(model, windows(4), tmp_path / activation, recipe, cache=False)
        assert outcome.checked_by.startswith("running" if is_fast else "decoding")
        assert (
            outcome.has_collapsed == any("another model" in each for each in outcome.warnings) == (activation == "tanh")
        )


LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [9.0] * 16}


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("mistral", {"sliding_window": 20}, "past 20 tokens"),
        ("phi3", {"rope_parameters": LONGROPE, "max_position_embeddings": 8192}, "longrope"),
        ("gemma3_text", {"sliding_window": 20}, None),
    ],
)
def test_what_only_long_text_shows_is_told_from_the_config(
    family, settings, words, is_installed, tmp_path, monkeypatch
):
    monkeypatch.setattr(runtime, "affordable_tokens", lambda parameters: 0)
    monkeypatch.setattr(runtime, "is_installed", lambda: is_installed)
    model, batches = build(family, **settings), windows(2, 48)
    recipe = {"extends": "mlx", "weights": {"bits": 8, "rounding": "nearest"}}
    outcome = quant.quantize(model, batches, tmp_path, recipe, cache=False)
    expected = quant.prepare(model, outcome.plan, batches[0])(**batches[0]).logits
    differs = relative_error(mlx_logits(tmp_path, batches[0]), expected) > CLOSE
    assert differs == (outcome.evaluation.verdict != "kept") == (words is not None)
    assert words is None or any(words in each for each in outcome.warnings)


@pytest.mark.parametrize(
    ("make", "recipe", "words"),
    [
        (zoo.residual, "mlx", "is for models of transformers"),
        (lambda: zoo.language("BertForMaskedLM"), "mlx", "a decoder alone"),
        (zoo.llama, "w4a16", "takes `format: affine`"),
        (zoo.llama, "w8a8", "no quantizers for inputs"),
        (zoo.llama, {"extends": "mlx", "transforms": ["smooth"]}, "cannot follow smooth"),
        (lambda: zoo.llama(hidden_size=48, intermediate_size=80), "mlx", "quantizes no layer"),
        (served.MODELS["GptOss"], "mlx", "unusual form"),
    ],
)
def test_what_a_folder_cannot_hold_is_refused(make, recipe, words, tmp_path, without_mlx):
    model, example = make()
    with pytest.raises(QuantplanError, match=words):
        quant.quantize(model, [example], tmp_path, recipe, format="mlx")
