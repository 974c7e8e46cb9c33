"""A merged adapter gives what peft's own model does."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quant
from quant import QuantplanError
from quant.sources.models.loading import load_model, source_of
from tests import zoo
from tests.backends.cases import relative_error
from tests.marks import needs_current_loader
from tests.sources.support import with_tokenizer
from tests.writers.served import MODELS

pytestmark = pytest.mark.filterwarnings("ignore")


def tied(**settings):
    return zoo.llama(tie_word_embeddings=True, **settings)


def resnet():
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], embedding_size=8)
    return transformers.ResNetForImageClassification(config).eval(), {"pixel_values": torch.randn(1, 3, 16, 16)}


def gpt_oss():
    return zoo.language(
        "GptOssForCausalLM", num_local_experts=4, head_dim=16, num_key_value_heads=2, intermediate_size=32
    )


EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KINDS = {
    "plain": (zoo.llama, {"target_modules": "all-linear"}),
    "patterns": (
        zoo.llama,
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 3}},
    ),
    "DoRA": (zoo.llama, {"use_dora": True, "target_modules": ["up_proj", "embed_tokens"]}),
    "Conv1D": (zoo.gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "bias": "all"}),
    "bias": (lambda: zoo.llama(attention_bias=True), {"lora_bias": True}),
    "tied head": (tied, {"target_modules": ["lm_head"]}),
    "tied embedding": (tied, {"target_modules": ["embed_tokens"]}),
    "saved head": (tied, {"modules_to_save": ["lm_head", "norm"]}),
    "kept tied": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied by LoRA": (tied, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (tied, {"trainable_token_indices": [7, 20, 44, 61]}),
    "convolution": (resnet, {"target_modules": ["convolution"], "modules_to_save": ["classifier"]}),
    "experts": (lambda: zoo.mixtral(intermediate_size=32), EXPERTS),
    "transposed experts": (gpt_oss, EXPERTS),
}


def trained(model, config):
    tuned = peft.get_peft_model(model, config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return tuned


def saved(folder, make=zoo.llama, **settings):
    model, example = make()
    model.save_pretrained(folder / "base")
    tuned = trained(type(model).from_pretrained(folder / "base"), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    tuned.save_pretrained(folder / "adapter")
    return tuned, example, model


def assert_same(source, tuned, example):
    expected = tuned(**example).logits
    assert relative_error(source.model(**example).logits, expected) < 1e-5
    return expected


def change_config(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("kind", KINDS)
def test_saved_or_in_memory_it_gives_pefts_logits(kind, tmp_path):
    make, settings = KINDS[kind]
    tuned, example, base = saved(tmp_path, make, **settings)
    if "input_ids" in example:
        example["input_ids"][0, 0] = 7
    expected = tuned(**example).logits
    assert relative_error(base(**example).logits, expected) > 1e-3
    for source in (load_model(str(tmp_path / "adapter")), source_of(tuned, example)):
        assert assert_same(source, tuned, example).equal(expected)
        source.model.save_pretrained(tmp_path / "merged")  # with its ties as they are now
        assert relative_error(type(base).from_pretrained(tmp_path / "merged")(**example).logits, expected) < 1e-5


def test_in_bfloat16_each_weight_is_pefts_and_is_made_when_it_is_read(tmp_path):
    tuned, _, _ = saved(tmp_path, lambda: (zoo.llama()[0].bfloat16(), None), target_modules="all-linear")
    source = load_model(str(tmp_path / "adapter"), lazy=True)
    assert all(each.is_meta for each in source.model.parameters())
    for name, expected in tuned.merge_and_unload().named_parameters():
        torch.testing.assert_close(source.read(name), expected)


def test_a_classifier_on_a_language_model(tmp_path):
    zoo.llama(pad_token_id=0)[0].save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    tuned = trained(model, peft.LoraConfig(task_type="SEQ_CLS"))
    tuned.save_pretrained(tmp_path / "adapter")
    source = load_model(str(tmp_path / "adapter"))
    assert_same(source, tuned, zoo.tokens())
    assert (source.weights, source.model.config.num_labels, source.unloaded.outline) == ("trained", 5, {})


@needs_current_loader
def test_added_tokens_and_the_adapters_tokenizer_reach_the_folder(tmp_path):
    with_tokenizer(tmp_path / "base", tied, chat_template="of the base")
    (tmp_path / "base" / "LICENSE").write_text("Free.")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(104)
    tuned = trained(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    tuned.save_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.chat_template = "of the adapter"
    tokenizer.save_pretrained(tmp_path / "adapter")

    out, example = tmp_path / "out", {"input_ids": torch.tensor([[5, 103, 9]])}
    quant.quantize(str(tmp_path / "adapter"), None, out, "vllm-w8a16")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert relative_error(loaded(**example).logits, tuned(**example).logits) < 0.02
    assert loaded.config.tie_word_embeddings and (out / "LICENSE").exists() and not list(out.glob("adapter*"))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "of the adapter"


def test_settings_that_training_changed_are_kept(tmp_path):
    zoo.llama()[0].save_pretrained(tmp_path / "base")
    rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", rope_parameters=rope)
    (tuned := trained(model, peft.LoraConfig())).save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "adapter")
    assert_same(load_model(str(tmp_path / "adapter")), tuned, zoo.tokens(32))


def test_one_with_the_names_of_an_older_transformers(tmp_path):
    tuned, example, _ = saved(tmp_path, MODELS["Llava"], target_modules=["v_proj"])
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = {
        name.replace("vision_tower", "vision_tower.vision_model"): each.clone()
        for name, each in load_file(path).items()
    }
    save_file(tensors, path)
    assert_same(load_model(str(tmp_path / "adapter")), tuned, example)


def test_beside_the_weights_it_is_merged_once_and_said(tmp_path):
    tuned, example, base = saved(tmp_path)
    base.save_pretrained(tmp_path / "adapter")
    change_config(tmp_path / "adapter", base_model_name_or_path="/gone")
    source = load_model(str(tmp_path / "adapter"))
    assert_same(source, tuned, example)
    assert "weights beside it" in source.notes[-1]


def test_one_from_when_experts_were_separate_layers(tmp_path):
    saved(tmp_path, zoo.mixtral, target_modules=["q_proj"])
    name, a, b = "model.layers.1.block_sparse_moe.experts.2.w3", torch.randn(4, 32), torch.randn(64, 4)
    halves = {f"base_model.model.{name}.lora_{key}.weight": each for key, each in (("A", a), ("B", b))}
    save_file(halves, tmp_path / "adapter" / "adapter_model.safetensors")
    merged = load_model(str(tmp_path / "adapter")).model
    state = load_file(tmp_path / "base" / "model.safetensors")
    state[f"{name}.weight"] = state[f"{name}.weight"] + 1.5 * b @ a
    (tmp_path / "base" / "model.safetensors").unlink()
    save_file(state, tmp_path / "base" / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(merged.state_dict(), load_model(str(tmp_path / "base")).model.state_dict())


def test_one_that_was_trained_on_the_model_without_its_head(tmp_path):
    model, example = zoo.llama()
    model.save_pretrained(tmp_path / "base")
    trained(model.model, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    change_config(tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "base"), auto_mapping=None)
    assert_same(load_model(str(tmp_path / "adapter")), model, example)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, r"cannot merge \(PREFIX_TUNING\)"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"use_what_comes_next": True}, "use_what_comes_next"),
        ({"init_lora_weights": "pissa"}, "pissa, which changes the base"),
        ({"base_model_name_or_path": "/gone/base"}, "is for /gone/base, which does not load.*base_model_name_or_path"),
        ({"base_model_name_or_path": "adapter"}, "is an adapter too"),
        ({"base_model_name_or_path": "wider"}, "does not fit wider, which has no place for model.layers.0"),
        ({"base_model_name_or_path": "shallower"}, "no place for model.layers.1"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"lora_alpha": "much"}, "adapter_config.json"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path)
    zoo.llama(hidden_size=64)[0].save_pretrained("wider")
    zoo.llama(num_hidden_layers=1)[0].save_pretrained("shallower")
    change_config(tmp_path / "adapter", **settings)
    with pytest.raises(QuantplanError, match=message):
        load_model("adapter")


def test_a_pickled_one_needs_the_flag(tmp_path):
    tuned, example, _ = saved(tmp_path)
    tuned.save_pretrained(tmp_path / "old", safe_serialization=False)
    with pytest.raises(QuantplanError, match="--allow-pickle"):
        load_model(str(tmp_path / "old"))
    assert_same(load_model(str(tmp_path / "old"), allow_pickle=True), tuned, example)


@needs_current_loader
@pytest.mark.parametrize("loaded_by", ["peft", "transformers"])
def test_a_model_in_memory_is_quantized_and_left_as_it_was(loaded_by, tmp_path):
    tuned, example, _ = saved(tmp_path)
    model = tuned if loaded_by == "peft" else transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    before = model(**example).logits
    outcome = quant.quantize(model, [zoo.tokens() for _ in range(3)], tmp_path / "out", "vllm-w8a16")
    assert model(**example).logits.equal(before) and not any("lora" in name for name in outcome.plan.layers)
    assert (
        relative_error(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**example).logits, before)
        < 0.02
    )


def test_in_memory_any_kind_that_peft_merges_will_do():
    model, example = zoo.llama()
    assert_same(source_of(tuned := trained(model, peft.IA3Config()), example), tuned, example)
    prompted = peft.get_peft_model(zoo.llama()[0], peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(QuantplanError, match="PROMPT_TUNING"):
        source_of(prompted, example)


def test_it_is_planned_without_the_bases_weights(tmp_path):
    saved(tmp_path, tied, modules_to_save=["lm_head"])
    whole = load_model(str(tmp_path / "adapter"))
    (tmp_path / "base" / "model.safetensors").unlink()
    hollow = load_model(str(tmp_path / "adapter"), no_weights=True)
    plans = [quant.make_plan(each.model, each.example, "w8a8", "eager") for each in (whole, hollow)]
    assert plans[0].layers == plans[1].layers
