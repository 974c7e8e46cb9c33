import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quant
from quant import QuantplanError
from quant.rounding.streamed import StreamedModel
from tests import zoo
from tests.sources.support import WORDS, with_tokenizer

RECIPE = {"activations": "none", "weights": {"bits": 4, "rounding": "gptq"}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the outcome, what was said, and for each calibration sample whether it is from the user's file."""
    with_tokenizer(tmp_path / "model", zoo.llama)
    (tmp_path / "text.txt").write_text(
        " ".join(WORDS[1 + number**3 // 7 % 5 + number // 97 % 2] for number in range(4000))
    )
    fed, round_plans = [], StreamedModel.round
    monkeypatch.setattr(
        StreamedModel, "round", lambda self, plans, data: fed.extend(data) or round_plans(self, plans, data)
    )

    def run(**options):
        fed.clear()
        said, options = [], {"samples": 18, "length": 24, "cache": False} | options
        outcome = quant.quantize(
            str(tmp_path / "model"), tmp_path / "text.txt", tmp_path / "out", RECIPE, tell=said.append, **options
        )
        return outcome, " ".join(said), [int(batch.kwargs["input_ids"].max()) < 7 for batch in fed]

    return run


def test_a_third_of_the_samples_are_the_model_s_own_and_the_card_says_so(run):
    outcome, said, are_given = run()
    assert are_given == [True, False, True] * 6
    assert "6 of the 18 samples are the model's own text" in said
    assert "6 of text that the model wrote itself" in outcome.calibrated_on


@pytest.mark.parametrize(("options", "own"), [({"own_text": 0}, 0), ({"quick": True}, 0), ({"own_text": 0.5}, 9)])
def test_the_share_can_be_chosen(run, options, own):
    are_given = run(**options)[2]
    assert (len(are_given), are_given.count(False)) == (18, own)


def test_a_model_that_cannot_write_is_calibrated_on_the_data_alone_unless_its_text_was_asked_for(run, monkeypatch):
    monkeypatch.setattr("transformers.GenerationMixin.generate", lambda *_, **__: 1 / 0)
    _, said, are_given = run()
    assert all(are_given) and "on your data alone" in said
    with pytest.raises(QuantplanError, match="failed to write"):
        run(own_text=0.5)


@pytest.mark.parametrize("share", [-0.1, 1, float("nan")])
def test_a_share_that_is_none_is_refused(run, share):
    with pytest.raises(QuantplanError, match="from 0 to under 1"):
        run(own_text=share)


def test_a_share_that_is_asked_for_holds_for_little_data_too(run):
    assert run(own_text=0.5, samples=4)[2].count(False) == 2


def test_tune_takes_a_share_too(tmp_path):
    with_tokenizer(tmp_path / "model", zoo.llama)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    batches = [{"input_ids": torch.randint(1, 7, (1, 24))} for _ in range(9)]
    quant.tune(model, batches, RECIPE, weight_bits=6, cache=tmp_path / "cache", own_text=0.5)
    [written] = (tmp_path / "cache").glob("text-*")
    assert load_file(written)["ids"].shape[1] == 24


def test_a_share_needs_data(tmp_path):
    with pytest.raises(QuantplanError, match="Add --data"):
        quant.quantize(zoo.llama()[0], None, tmp_path / "out", RECIPE, own_text=0)


def test_other_models_have_no_text_to_mix(tmp_path):
    with pytest.raises(QuantplanError, match="continues text"):
        quant.quantize(zoo.bert()[0], [zoo.tokens() for _ in range(4)], tmp_path / "out", RECIPE, own_text=0.5)
