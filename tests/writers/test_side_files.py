"""A written folder has all that its source had, apart from the weights and what is the user's own."""

import json

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import quant
from quant import QuantplanError
from quant.outputs.declarations import files_under
from tests import zoo
from tests.marks import needs_current_loader
from tests.sources.support import rewrite, with_tokenizer

pytestmark = [needs_current_loader, pytest.mark.filterwarnings("ignore")]

KEPT = [
    "LICENSE",
    "modeling_mine.py",
    "mine/__init__.py",
    "additional_chat_templates/rag.jinja",
    "head.pt",
    "heads/sparse.safetensors",
    "heads/labels.json",
    "token_utils.py",
    "test_model.py",
]
LEFT = [
    ".env", ".git/config", "pytorch_model.bin", "consolidated.safetensors", "model.gguf", "onnx/model.onnx",
    "onnx/config.json", "checkpoint-9/optimizer.pt", "checkpoint-9/vocab.txt", "training_args.bin",
    "hf_quant_config.json", "runs/events.out.tfevents.1", "__pycache__/a.pyc", "train.jsonl", "eval/results.csv",
    "data/rows.json", "train.txt", "hf_token.txt", "credentials.json", "id_rsa", "slurm-1.out", "images/1.jpg",
]  # fmt: skip


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


def quantize(source, out, data=None):
    return quant.quantize(str(source), data, out, "vllm-w8a16", check=False)


@pytest.fixture
def source(tmp_path):
    with_tokenizer(tmp_path / "model", zoo.llama)
    return tmp_path / "model"


def test_all_is_copied_but_weights_and_private_data(source, tmp_path):
    own = files_under(source)
    put(source, [*KEPT, *LEFT, "letters/mine.txt"])
    outcome = quantize(source, tmp_path / "out", source / "letters")
    assert set(files_under(tmp_path / "out")) == {*own, *KEPT, "plan.yaml", "README.md", ".quantplan.json"}
    assert any("not copied" in each and "eval, hf_token.txt" in each for each in outcome.warnings)


def test_a_draft_block_of_an_fp8_source_is_carried_in_float_and_masks_are_not(source, tmp_path):
    codes = {"mtp.fc.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "mtp.fc.weight_scale": torch.tensor(0.5)}
    others = {"mtp.fc.input_scale": torch.tensor(2.0), "model.layers.0.self_attn.bias": torch.ones(1, 1, 8, 8).bool()}
    rewrite(source, lambda state: state | codes | others)
    quantize(source, tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert written.keys() & (codes | others).keys() == {"mtp.fc.weight"}
    assert written["mtp.fc.weight"].equal(torch.full((4, 4), 0.5))


def test_the_next_result_replaces_subfolders_and_spares_the_users_files(source, tmp_path):
    put(source, KEPT)
    quantize(source, out := tmp_path / "out")
    put(out, ["mine/notes.txt"])
    (out / "README.md").write_text("My own card")
    for name in ("mine/__init__.py", "additional_chat_templates/rag.jinja"):
        (source / name).unlink()
    quantize(source, out)
    assert files_under(out / "mine") == ["notes.txt"] and not (out / "additional_chat_templates").exists()
    assert (out / "README.md").read_text() == "My own card"
    (source / "mine" / "notes.txt").write_text("other notes")
    with pytest.raises(QuantplanError, match=r"holds mine/notes\.txt"):
        quantize(source, out)


def test_nothing_is_written_or_removed_through_a_link(source, tmp_path):
    put(source, KEPT)
    quantize(source, out := tmp_path / "out")
    (out / "mine").rename(tmp_path / "elsewhere")
    (out / "mine").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(QuantplanError, match="is a file or a link"):
        quantize(source, out)
    (source / "mine" / "__init__.py").unlink()
    quantize(source, out)
    assert files_under(tmp_path / "elsewhere") == ["__init__.py"]


def test_a_checkpoint_of_the_users_keeps_the_sources_settings_for_generating(source, cli, tmp_path):
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    cli("quantize", source, "--checkpoint", source / "model.safetensors", "-r", "vllm-w8a16", "--no-check", "-o", "out")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text()) == {"eos_token_id": [2, 9]}


def test_settings_for_generating_that_the_user_changed_are_kept(source, tmp_path):
    model = type(zoo.llama()[0]).from_pretrained(source)
    model.generation_config.repetition_penalty = 1.3
    quant.quantize(model, None, tmp_path / "out", "vllm-w8a16", check=False)
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["repetition_penalty"] == 1.3


@pytest.mark.parametrize("recipe", ["vllm-w8a16", "vllm-w8a8"])
def test_sentence_transformers_gives_the_same_embeddings(recipe, tmp_path):
    with_tokenizer(tmp_path / "bert", lambda: zoo.language("BertModel"), pad_token="[UNK]")
    steps = [
        modules.Transformer(str(tmp_path / "bert")),
        modules.Pooling(32, "max"),
        modules.Dense(32, 8),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=steps).save(str(tmp_path / "embedder"), create_model_card=False)
    quant.quantize(str(tmp_path / "embedder"), None, tmp_path / "out", recipe, check=False)
    found, expected = (
        SentenceTransformer(str(tmp_path / name)).encode(["the cat sat", "the dog ran off"], convert_to_tensor=True)
        for name in ("out", "embedder")
    )
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
