"""A file takes all that the model's tokenizer or processor gives, and a reranker is judged by its ranking."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import quant
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from tests import zoo
from tests.backends.cases import relative_error
from tests.marks import needs_sound_exporter

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(a + b for a in "abcdefghi" for b in "abcdefghi")]


def words(count):
    return " ".join(WORDS[index] for index in torch.randint(5, len(WORDS), (count,)))


@pytest.fixture
def reranker(tmp_path):
    zoo.bert(num_labels=1, initializer_range=0.2)[0].save_pretrained(tmp_path / "model")
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(
        tmp_path / "model"
    )
    rows = [{"query": words(7), "passage": words(20)} for _ in range(36)]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    return str(tmp_path / "model"), tmp_path / "pairs.json", rows


@needs_sound_exporter
@pytest.mark.parametrize("given", ["by name", "in memory", "without data"])
def test_a_rerankers_folder_scores_pairs_as_the_model_does(given, reranker, tmp_path):
    name, data, rows = reranker
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    recipe = {"extends": "onnx-transformer", "weights": {"rounding": "nearest"}, "activations": {"balance": 0}}
    data = None if given == "without data" else data
    outcome = quant.quantize(model if given == "in memory" else name, data, tmp_path / "out", recipe, format="onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    pairs = tokenizer([row["query"] for row in rows], [row["passage"] for row in rows], return_tensors="pt")
    session = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx")
    scores = torch.from_numpy(session.run(None, {key: each.numpy() for key, each in pairs.items()})[0])
    assert relative_error(scores, model(**pairs).logits) < 0.1
    assert data is None or 0.9 < outcome.evaluation.figures["ranking"] <= 1


@pytest.mark.parametrize(
    "row",
    [
        {"passage": "bb cc dd ee", "title": "ff gg hh ii", "query": "aa"},
        {"query": "aa", "negative": "ff gg hh ii ff", "positive": "bb cc dd ee"},
        {"query": "aa", "documents": ["bb cc dd ee", "ff gg hh ii"]},
    ],
)
def test_the_query_comes_first_however_short_it_is(row, reranker, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([row] * 8))
    [batch] = read_batches(tmp_path / "rows.json", load_model(reranker[0]), 1)
    assert " ".join(WORDS[token] for token in batch["input_ids"][0]) == "[CLS] aa [SEP] bb cc dd ee [SEP]"


def test_a_reranker_without_pairs_is_warned_of(reranker):
    with pytest.warns(UserWarning, match="gave it no pairs"):
        read_batches(reranker[1], load_model(reranker[0]), 2, columns=["query"])


def test_an_embedder_is_loaded_without_the_head_that_it_was_trained_with(reranker):
    name, data, _ = reranker
    Path(name, "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    source = load_model(name)
    assert type(source.model) is transformers.BertModel
    assert [batch["input_ids"].shape[1] - 2 for batch in read_batches(data, source, 2)] == [7, 20]


def test_an_example_without_token_types_is_refused_only_for_pairs(reranker):
    name, data, _ = reranker
    source = load_model(name, inputs=["input_ids=1x8:int64"])
    assert list(read_batches(data, source, 1, columns=["query"])[0]) == ["input_ids"]
    with pytest.raises(quant.QuantplanError, match="also gives the model token_type_ids, which the example lacks"):
        read_batches(data, source, 1)


def test_arrays_may_leave_token_types_out_or_bring_them(reranker, tmp_path):
    ids, types = np.full((2, 4), 7), np.array([[0, 0, 1, 1]] * 2)
    np.savez(tmp_path / "ids.npz", input_ids=ids)
    assert read_batches(tmp_path / "ids.npz", load_model(reranker[0]), 1)[0]["token_type_ids"].tolist() == [[0] * 4]
    np.savez(tmp_path / "both.npz", input_ids=ids, token_type_ids=types)
    zoo.bert()[0].save_pretrained(tmp_path / "bare")
    assert read_batches(tmp_path / "both.npz", load_model(str(tmp_path / "bare")), 1)[0]["token_type_ids"].tolist() == [
        [0, 0, 1, 1]
    ]


def test_the_mask_of_a_sound_is_an_input_if_the_extractor_gives_it(tmp_path):
    zoo.language("Wav2Vec2ForCTC", conv_dim=(8,) * 7)[0].save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(tmp_path)
    assert list(load_model(str(tmp_path)).example) == ["input_values", "attention_mask"]


@pytest.mark.parametrize(
    ("swaps", "kept", "verdict"), [(0, 1, "kept"), (2, 1 - 1 / 45, "kept"), (8, 1 - 28 / 45, "collapsed")]
)
def test_the_share_of_pairs_that_keep_their_order(swaps, kept, verdict):
    table = torch.nn.Embedding.from_pretrained(100 + torch.arange(10.0)[:, None], freeze=False)
    ids = torch.arange(10)
    found = quant.evaluate(table, lambda ids: table(torch.where(ids < swaps, swaps - 1 - ids, ids)), ids.split(2))
    assert (found.figures["ranking"], found.verdict) == (pytest.approx(kept), verdict)
