import pytest
import torch
import transformers

import quant
from quant.sources.models.loading import load_model
from tests import zoo
from tests.sources.support import rewrite


def llava():
    vision = {**zoo.SMALL, "model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
    config = transformers.LlavaConfig(vision_config=vision, text_config=dict(zoo.SMALL), image_token_index=99)
    return transformers.LlavaForConditionalGeneration(config)


def resnet():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
    model(torch.randn(2, 3, 32, 32))  # gives the running statistics values of their own
    return model


def wav2vec2():
    return zoo.language("Wav2Vec2ForCTC", conv_dim=(8,) * 7)[0]


FAMILIES = {
    "tied, in bfloat16": lambda: zoo.llama(tie_word_embeddings=True)[0].bfloat16(),
    "stacked experts": lambda: zoo.mixtral(num_local_experts=11)[0],
    "renamed head": lambda: zoo.language("GPTNeoXForCausalLM")[0],
    "tied bias": lambda: zoo.language("BertForMaskedLM")[0],
    "kept in float32": lambda: zoo.language("T5ForConditionalGeneration", d_ff=32)[0].half(),
    "split tensors": lambda: zoo.language("NomicBertModel")[0],
    "vision tower": llava,
    "saved buffers": resnet,
    "weight norm": wav2vec2,
}


def assert_loads_as_usual(folder):
    usual, lazy = load_model(str(folder)), load_model(str(folder), lazy=True)
    assert usual.read is None
    expected = dict(usual.model.named_parameters(remove_duplicate=False))
    for name, parameter in lazy.model.named_parameters(remove_duplicate=False):
        assert parameter.is_meta and parameter.dtype == expected[name].dtype
        torch.testing.assert_close(lazy.read(name), expected.pop(name).detach(), rtol=0, atol=0)
    assert not expected
    assert list(dict(lazy.model.named_parameters())) == list(dict(usual.model.named_parameters()))
    torch.testing.assert_close(dict(lazy.model.named_buffers()), dict(usual.model.named_buffers()), rtol=0, atol=0)
    assert lazy.model.config.to_dict() == usual.model.config.to_dict()
    assert getattr(lazy.model, "generation_config", None) == getattr(usual.model, "generation_config", None)
    assert lazy.weights == usual.weights and not lazy.model.training
    return usual, lazy


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_read_lazily_give_what_from_pretrained_gives(family, tmp_path):
    FAMILIES[family]().save_pretrained(tmp_path, max_shard_size="20KB")
    assert_loads_as_usual(tmp_path)


def test_a_base_models_checkpoint_gets_the_prefix_and_the_same_plan(tmp_path):
    zoo.gpt2()[0].transformer.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("GPT2Model", "GPT2LMHeadModel"))
    usual, lazy = assert_loads_as_usual(tmp_path)
    assert quant.make_plan(lazy.model, lazy.example).layers == quant.make_plan(usual.model, usual.example).layers


@pytest.mark.parametrize("factor", [1, 2])
def test_a_head_saved_beside_its_embedding_is_tied_only_if_equal(factor, tmp_path):
    zoo.llama(tie_word_embeddings=True)[0].save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: state | {"lm_head.weight": factor * state["model.embed_tokens.weight"]})
    model = assert_loads_as_usual(tmp_path)[1].model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)


def test_a_missing_tensor_is_read_with_its_initial_values(tmp_path):
    zoo.llama()[0].save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: {name: tensor for name, tensor in state.items() if name != "model.norm.weight"})
    assert_loads_as_usual(tmp_path)


def test_writing_to_a_tensor_does_not_change_the_next_read(tmp_path):
    model, _ = zoo.llama()
    model.save_pretrained(tmp_path)
    source = load_model(str(tmp_path), lazy=True)
    source.read("lm_head.weight").zero_()
    assert source.read("lm_head.weight").equal(model.lm_head.weight)


def test_other_sources_load_as_usual(tmp_path):
    model, _ = zoo.llama()
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    for source in (load_model(str(tmp_path), lazy=True, allow_pickle=True), load_model("tests.zoo:bert", lazy=True)):
        assert source.read is None and not any(parameter.is_meta for parameter in source.model.parameters())
