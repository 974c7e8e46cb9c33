"""transformers loads our compressed-tensors folders, and gives the prepared model's logits."""

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import quant
from quant import QuantplanError
from quant.writers import hub_folder
from tests import zoo
from tests.backends.cases import relative_error
from tests.marks import needs_current_loader
from tests.writers.served import MODELS, RECIPES, build, errors, load, logits, write, writer_for

pytestmark = needs_current_loader

SIZE = 130_000
CASES = [
    *(("Llama", recipe) for recipe in ("w4a16", "any widths", "w8a8", "static", "fp8", "nvfp4", "mxfp4", "embedding")),
    *(("Mixtral", recipe) for recipe in ("asymmetric", "w8a8", "mxfp4", "float experts")),
    *((family, recipe) for family in ("Llama", "Qwen3Moe") for recipe in ("fp8-block", "nvfp4-w4a4", "kv")),
    ("Gemma3Vision", "kv"),
    ("GptOss", "kv"),
    ("Qwen2Moe", "any widths"),
    ("Qwen3Moe", "fp8"),
    ("DeepseekV3", "mixed"),
    ("Llama4", "w4a16"),
    ("GptOss", "w8a16"),
    ("Llava", "mixed"),
    ("Gemma3Vision", "towers"),
    ("Gemma2", "nvfp4"),
    ("Phi3", "asymmetric"),
    ("Falcon", "asymmetric"),
    ("GPTNeoX", "embedding"),
    ("OPT", "static"),
]


@pytest.mark.parametrize(("family", "recipe"), CASES)
def test_transformers_gives_the_prepared_models_logits(family, recipe, tmp_path):
    loaded, in_float = errors(family, recipe, tmp_path / "served")
    assert loaded < 1e-5 and in_float > 2e-4


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("family", ["Mixtral", "Llava", "Gemma2"])
def test_tensors_have_the_checkpoints_names_and_the_config_passes_check(family, tmp_path):
    model, example = build(family)
    model.save_pretrained(tmp_path / "float")
    write(model, example, "vllm-w8a8", tmp_path / "served")
    names = {name for name in tensors_in(tmp_path / "served") if not name.endswith("weight_scale")}
    assert names == tensors_in(tmp_path / "float").keys()
    assert quant.check(model, example, tmp_path / "served", frontend="eager") == []


def test_shards_load(tmp_path, monkeypatch):
    model, example = build("Llama")
    monkeypatch.setattr(hub_folder, "SHARD_BYTES", 40_000)
    prepared, _, _ = write(model, example, RECIPES["w4a16"], tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1 and not (tmp_path / "model.safetensors").exists()
    assert relative_error(logits(load(model, tmp_path), example), logits(prepared, example)) < 1e-5


def test_a_folder_is_tuned_to_a_size_from_disk_and_keeps_its_tokenizer(tmp_path):
    model, example = build("Qwen2Moe", torch.bfloat16)
    model.save_pretrained(tmp_path / "float")
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template="hello").save_pretrained(tmp_path / "float")
    batches, folder = [zoo.tokens(16) for _ in range(4)], tmp_path / "served"
    outcome = quant.quantize(
        str(tmp_path / "float"), batches, folder, format="compressed-tensors", size=SIZE, cache=False, check=False
    )
    assert 0.9 * SIZE < outcome.size == (folder / "model.safetensors").stat().st_size <= SIZE
    assert not any("vLLM" in warning for warning in outcome.warnings)
    assert AutoTokenizer.from_pretrained(folder).chat_template == "hello"
    assert relative_error(logits(AutoModelForCausalLM.from_pretrained(folder), example), logits(model, example)) < 0.2


@pytest.mark.parametrize(
    ("family", "recipe", "dtype", "words"),
    [
        ("Mixtral", RECIPES["asymmetric"] | {"target": "vllm-only"}, "float32", "zero points"),
        ("Mixtral", "int8", "float32", "vLLM refuses static int8 inputs on experts"),
        ("Llama", "w8a8", "bfloat16", "rounded to bfloat16"),
        ("Llama", RECIPES["mxfp4"], "float32", "only in bfloat16"),
        ("Falcon", RECIPES["mixed"], "float32", "only if all of its packed layers have one scheme"),
    ],
)
def test_says_what_a_loader_will_not_do(family, recipe, dtype, words, tmp_path):
    _, _, notes = write(*build(family, getattr(torch, dtype)), recipe, tmp_path)
    assert any(words in note for note in notes)


@pytest.mark.parametrize(
    ("make", "recipe", "words"),
    [
        (zoo.gpt2, "w8a8", "no form for Conv1D"),
        (zoo.gpt2, "vllm-w8a8", "quantizes no layer"),
        (zoo.llama, {"extends": "w8a8", "activations": {"balance": 0.5}}, "no `balance`"),
        (zoo.llama, {"weights": {"format": "q4_0"}}, "no q4_0"),
        (zoo.llama, "int8-attention", "products of two activations"),
        (zoo.llama, {"transforms": ["merge_linears"]}, "merge_linears changes"),
        (MODELS["Mixtral"], {"extends": "w4a16", "weights": {"group_size": 32, "asymmetric": True}}, "wrong results"),
        (MODELS["GptOss"], "w8a8", "saved as one tensor"),
        (zoo.residual, "int8", "is for models of transformers"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_calibration(make, recipe, words, tmp_path):
    model, example = make()
    with pytest.raises(QuantplanError, match=words):
        writer_for(model, tmp_path).check(quant.make_plan(model, example, recipe, "eager"))
