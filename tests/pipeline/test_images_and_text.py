"""Models that read images and text go from text, or from chats with images, to a folder that has all of them."""

import json

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import quant
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from quant.writers.onnx.session import Session
from tests import multimodal
from tests.backends.cases import relative_error
from tests.marks import needs_current_loader

pytestmark = [needs_current_loader, pytest.mark.filterwarnings("ignore")]

SMALL = {"format": "compressed-tensors", "samples": 8, "length": 32, "cache": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By family: its folder, and the tensors there that transformers does not load."""
    folders = {family: tmp_path_factory.mktemp(family) for family in multimodal.FAMILIES}
    return {family: (folder, multimodal.save(family, folder)) for family, folder in folders.items()}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(multimodal.sentence(1000))
    return tmp_path / "text.txt"


def chat(*images):
    question = [*({"type": "image", "image": str(each)} for each in images), {"type": "text", "text": "w1 w2"}]
    answer = [{"type": "text", "text": multimodal.sentence(8)}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def picture(path, seed=0):
    Image.effect_noise((24 + 8 * (seed % 3), 24), 40 + seed).convert("RGB").save(path)
    return path


def with_an_image(folder, tmp_path):
    processor, turns = transformers.AutoProcessor.from_pretrained(folder), chat(picture(tmp_path / "seen.png"))
    return processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")


def is_language(name):
    return "language_model" in name


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_from_text_to_a_folder_that_lacks_nothing(family, saved, text, tmp_path):
    (source, unloaded), out = saved[family], tmp_path / "out"
    outcome = quant.quantize(str(source), text, out, **SMALL)
    assert outcome.blocks > 4
    towers = {name: layer for name, layer in outcome.plan.layers.items() if layer.tower == "pixel_values"}
    assert len(towers) > 10 and not any(map(is_language, towers))

    before, after = (load_file(each / "model.safetensors") for each in (source, out))
    packed = {name for name in before if f"{name}_packed" in after}
    assert len(packed) >= 24 and all(map(is_language, packed)) and packed.isdisjoint(unloaded)
    assert all(after[name].equal(before[name]) for name in before.keys() - packed)
    assert after.keys() - before.keys() == {
        f"{name}_{part}" for name in packed for part in ("packed", "scale", "shape")
    }
    for file in set(source.iterdir()) - {source / "model.safetensors", source / "config.json"}:
        assert (out / file.name).read_bytes() == file.read_bytes()
    config = json.loads((out / "config.json").read_text())
    assert config["text_config"] == json.loads((source / "config.json").read_text())["text_config"] | {
        "dtype": "float32"
    }

    from compressed_tensors.utils.match import match_name

    ignored = config["quantization_config"]["ignore"]
    for name in (name for name in before if name.endswith(("proj.weight", "fc.weight")) and before[name].dim() == 2):
        assert any(match_name(name.removesuffix(".weight"), entry) for entry in ignored) == (name not in packed)
    inputs = with_an_image(out, tmp_path)
    models = [transformers.AutoModelForImageTextToText.from_pretrained(each) for each in (out, source)]
    error = relative_error(*(model(**inputs).logits for model in models))
    assert 0.5 < error / outcome.evaluation.errors["logits"] < 2  # untrained, they lose 5% to 30%
    assert [
        each for each in quant.check(models[1], dict(inputs), out, frontend="eager") if each.kind == "no-match"
    ] == []


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_a_chat_becomes_what_the_processor_makes_of_it(family, saved, tmp_path):
    source, _ = saved[family]
    turns = chat(picture(tmp_path / "a.png"), picture(tmp_path / "b.png", 1))
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    [batch] = read_batches(tmp_path / "chats.jsonl", load_model(str(source)), 1)
    processor = transformers.AutoProcessor.from_pretrained(source)
    expected = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    torch.testing.assert_close(batch, dict(expected))


@pytest.mark.parametrize("family", multimodal.FAMILIES)
def test_chats_with_and_without_images_stream_and_calibrate_the_tower(family, saved, tmp_path):
    chats = [chat(*[picture(tmp_path / f"{index}.png", index)] * (index % 2)) for index in range(6)]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": each} for each in chats]))
    recipe = {"extends": "w8a8", "activations": {"mode": "static", "granularity": "tensor"}}
    outcome = quant.quantize(str(saved[family][0]), tmp_path / "chats.json", tmp_path / "out", recipe, samples=4)
    assert any(layer.quantized for layer in outcome.plan.layers.values() if layer.tower == "pixel_values")
    assert outcome.blocks > 4 and outcome.evaluation.verdict == "kept"
    assert not any("never fired" in each for each in outcome.warnings)


@pytest.mark.parametrize(
    "row",
    [
        {
            "images": ["a.png"],
            "messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w1"}]}],
        },
        {"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nw1"}]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, {"text": "w1"}]}
            ]
        },
        {"file_name": "a.png", "question": "w1"},
    ],
    ids=["TRL", "LLaVA", "OpenAI", "a table"],
)
def test_the_ways_to_name_an_image(row, saved, tmp_path):
    Image.new("RGB", (16, 16), "white").save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [batch] = read_batches(tmp_path, load_model(str(saved["gemma3"][0])), 1)
    words = transformers.AutoTokenizer.from_pretrained(saved["gemma3"][0]).decode(batch["input_ids"][0])
    assert words == f"<s>user:\n\n<boi>{'<image_pad>' * 4}<eoi>\n\nw1"
    assert batch["pixel_values"].eq(1).all()


@pytest.mark.parametrize(
    ("image", "message"),
    [("absent.png", "Cannot read the image .*absent"), ("https://a.invalid/a.png", "fetches nothing")],
)
def test_an_image_that_is_not_there_is_named(image, message, saved, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat(image)}))
    with pytest.raises(quant.QuantplanError, match=message):
        read_batches(tmp_path / "chats.jsonl", load_model(str(saved["gemma3"][0])), 1)


@pytest.mark.parametrize("goal", [{}, {"weight_bits": 6}])
def test_without_data_the_tower_stays_in_float_under_any_recipe(goal, saved, tmp_path):
    recipe = {"extends": "w4a16", "weights": {"rounding": "gptq", "group_size": 32}}
    settings = SMALL | {"format": None} | goal
    plan = quant.quantize(str(saved["qwen3_5"][0]), None, tmp_path / "out", recipe, **settings).plan
    quantized = [name for name, layer in plan.layers.items() if layer.quantized]
    assert len(quantized) > 20 and all(is_language(name) or name == "lm_head" for name in quantized)


def test_a_plan_with_a_tower_is_carried_out_on_text_and_says_what_was_unseen(saved, text, tmp_path):
    source = load_model(str(saved["gemma3"][0]))
    plan = quant.make_plan(source.model, source.example, "w8a8")
    outcome = quant.quantize(source.name, text, tmp_path / "out", plan=plan, samples=4, length=16)
    assert outcome.blocks > 4 and any("no pixel_values" in each and "vision_tower" in each for each in outcome.warnings)


@pytest.mark.parametrize("size", [None, "1MB"])
def test_an_onnx_file_never_loses_its_images_in_silence(size, saved, text, tmp_path):
    with pytest.raises(quant.QuantplanError, match="no pixel_values, so an ONNX file would lack"):
        quant.quantize(str(saved["gemma3"][0]), text, tmp_path / "model.onnx", size=size, samples=4, length=16)


def test_an_onnx_file_takes_the_images_of_chats(saved, tmp_path):
    chats = [{"messages": chat(picture(tmp_path / f"{index}.png", index))} for index in range(3)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    quant.quantize(str(saved["gemma3"][0]), tmp_path / "chats.json", tmp_path / "model.onnx", check=False)
    inputs, model = with_an_image(saved["gemma3"][0], tmp_path), load_model(str(saved["gemma3"][0])).model
    assert relative_error(Session(tmp_path / "model.onnx").run(inputs)["logits"], model(**inputs).logits) < 0.1


def test_the_length_counts_from_the_end_of_the_last_image(saved, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat(picture(tmp_path / "a.png"))}))
    [batch] = read_batches(tmp_path / "chats.jsonl", load_model(str(saved["gemma3"][0])), 1, length=2)
    assert [multimodal.WORDS[token] for token in batch["input_ids"][0, -6:-1]] == [*["<image_pad>"] * 4, "<eoi>"]


def test_a_model_in_memory_keeps_its_draft_block(saved, tmp_path):
    source, draft = saved["qwen3_5"]
    model = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(source)
    quant.quantize(model, None, tmp_path / "out", "vllm-w8a16", check=False)
    assert load_file(tmp_path / "out" / "model.safetensors").keys() >= draft.keys()
