"""Loading by id, from a hub that the test serves itself."""

import gzip
import json

import pyarrow.parquet
import pytest
import torch
from huggingface_hub import constants

import quant
from quant import QuantplanError
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from tests import zoo
from tests.sources.support import sentences, with_tokenizer
from tests.sources.test_adapters import assert_same, change_config, saved


@pytest.mark.parametrize(
    ("name", "message"), [("gated", "is gated.*log in"), ("absent", "Cannot find"), ("down", "Cannot reach the hub")]
)
def test_each_fault_has_its_own_message(name, message, hub):
    with pytest.raises(QuantplanError, match=message):
        load_model(f"acme/{name}")


def test_a_revision_and_the_cache_without_a_network(hub, monkeypatch):
    models = {revision: zoo.llama()[0] for revision in ("main", "v1")}
    for revision, model in models.items():
        model.save_pretrained(hub / "llama" / revision, max_shard_size="50KB")
    with pytest.raises(QuantplanError, match="has no revision 'v2'"):
        load_model("acme/llama", revision="v2")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        source = load_model("acme/llama", revision="v1", lazy=True)
        assert source.read("lm_head.weight").equal(models["v1"].lm_head.weight)
    assert load_model("acme/llama", revision="v1").model.lm_head.weight.equal(models["v1"].lm_head.weight)
    with pytest.raises(QuantplanError, match="Cannot reach the hub"):
        load_model("acme/llama")


def test_no_service_is_asked_to_convert_pickled_weights(hub, monkeypatch):
    model, _ = zoo.llama()
    model.config.save_pretrained(hub / "old" / "main")
    torch.save(model.state_dict(), hub / "old" / "main" / "pytorch_model.bin")
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *args, **kwargs: asked.append(args))
    with pytest.raises(QuantplanError, match="--allow-pickle"):
        load_model("acme/old")
    assert load_model("acme/old", allow_pickle=True).model.lm_head.weight.equal(model.lm_head.weight)
    assert not asked


def test_a_mirror_that_does_not_say_what_is_missing(hub):
    (hub / "mirror").touch()
    model, _ = zoo.llama()
    model.save_pretrained(hub / "llama" / "main", max_shard_size="50KB")
    assert load_model("acme/llama").model.lm_head.weight.equal(model.lm_head.weight)
    with pytest.raises(QuantplanError, match="Cannot find the model 'acme/lama'"):
        load_model("acme/lama")
    model.config.save_pretrained(hub / "bare" / "main")
    with pytest.raises(QuantplanError, match="has no weights in safetensors"):
        load_model("acme/bare")


def test_an_outage_is_not_called_a_missing_file(hub, tmp_path):
    with_tokenizer(hub / "llama" / "main", zoo.llama)
    load_model("acme/llama", no_weights=True)
    (hub / "outage").touch()
    with pytest.raises(QuantplanError, match="Cannot reach the hub"):
        load_model("acme/llama")
    (hub / "outage").unlink()
    source = load_model("acme/llama")
    (hub / "outage").touch()
    (tmp_path / "text.txt").write_text("the cat")
    with pytest.raises(QuantplanError, match="Cannot reach the hub"):
        read_batches(tmp_path / "text.txt", source, 1)
    outcome = quant.quantize("acme/llama", None, tmp_path / "out", "vllm-w8a16", check=False)
    assert any("Only the files of acme/llama that were downloaded before" in each for each in outcome.warnings)


def test_an_adapter_and_the_files_of_its_base_come_from_the_hub(hub, tmp_path):
    (hub / "tuned").mkdir()
    tuned, example, base = saved(hub / "tuned")
    change_config(hub / "tuned" / "adapter", base_model_name_or_path="acme/llama", revision="v1")
    base.save_pretrained(hub / "llama" / "v1")
    (hub / "llama" / "v1" / "LICENSE").write_text("Free.")
    assert_same(load_model("acme/tuned", revision="adapter"), tuned, example)
    quant.quantize(load_model("acme/tuned", revision="adapter"), None, tmp_path / "out", "vllm-w8a16", check=False)
    assert (tmp_path / "out" / "LICENSE").read_text() == "Free."


@pytest.fixture
def reviews(hub, monkeypatch, tmp_path):
    """Data sets with one part and with two. Returns what reads a name."""
    from datasets import config

    monkeypatch.setattr(
        config, "HUB_DATASETS_URL", config.HUB_DATASETS_URL.replace(config.HF_ENDPOINT, constants.ENDPOINT)
    )
    monkeypatch.setattr(config, "HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(config, "USE_PARQUET_EXPORT", False)
    folder = hub / "reviews" / "main"
    folder.mkdir(parents=True)
    for split, text in {"test": "the cat ran", "train_sft": "the cat sat"}.items():
        pyarrow.parquet.write_table(pyarrow.table({"text": [text] * 3}), folder / f"{split}.parquet")
    cats = [{"split": split, "path": f"{split}.parquet"} for split in ("test", "train_sft")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'cats', 'data_files': cats}])}\n---\n"
    )
    other = hub / "pets" / "main"
    other.mkdir(parents=True)
    (other / "dogs.jsonl.gz").write_bytes(gzip.compress(b'{"text": "the dog ran"}'))
    parts = [{"config_name": name, "data_files": "dogs.jsonl.gz"} for name in ("dogs", "wolves")]
    (other / "README.md").write_text(f"---\nconfigs: {json.dumps(parts)}\n---\n")
    source = with_tokenizer(tmp_path / "bert", zoo.bert)
    return lambda name: sentences(read_batches(name, source, 1))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("reviews", "the cat sat"),
        ("reviews:test", "the cat ran"),
        ("reviews:cats:test", "the cat ran"),
        ("pets:dogs", "the dog ran"),
    ],
)
def test_a_data_set_by_name(name, text, reviews):
    assert reviews(f"acme/{name}") == [text]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pets", "several parts: dogs, wolves. Name one, as acme/pets:dogs"),
        ("reviews:dev", "no part or split 'dev'"),
        ("absent", "no file or folder acme/absent, and the hub gives no such data set"),
        ("down", "cannot be read from the hub"),
        ("rows.jsonl", r"no file or folder acme/rows.jsonl\. Give"),
    ],
)
def test_a_data_set_that_cannot_be_read_says_why(name, message, reviews):
    with pytest.raises(QuantplanError, match=message):
        reviews(f"acme/{name}")
