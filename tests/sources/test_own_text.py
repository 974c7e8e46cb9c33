import pytest
import torch

from quant import QuantplanError
from quant.execution import on_demand
from quant.execution.digests import HashingReader
from quant.execution.weight_store import reader_of
from quant.sources.data.generating import runnable
from quant.sources.data.own_text import nucleus_sample, write_batches
from quant.sources.models.loading import load_model
from tests import zoo
from tests.sources.support import WORDS, rewrite, sentences, with_tokenizer


def counter():
    """A language model in bfloat16 that follows each token with the next in its vocabulary, past its end token."""
    model, example = zoo.llama(vocab_size=len(WORDS), eos_token_id=5)
    for parameter in model.model.layers.parameters():
        parameter.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(len(WORDS), 32)
    model.lm_head.weight.data = 10 * torch.eye(len(WORDS), 32).roll(1, 0)
    model.generation_config.no_repeat_ngram_size = 2
    return model.bfloat16(), example


def ids(batches):
    return torch.cat([batch["input_ids"] for batch in batches])


@pytest.mark.parametrize("lazy", [False, True])
def test_the_text_is_the_models_own_and_starts_as_it_expects(lazy, tmp_path):
    with_tokenizer(tmp_path, counter, starts_with_bos=True)
    source = load_model(str(tmp_path), lazy=lazy)
    written = ids(write_batches(source, 4, length=40, cache=tmp_path))
    assert written.shape == (4, 40) and set(written[:, 0].tolist()) == {WORDS.index("<s>")}
    assert len(set(written[:, 1].tolist())) == 4
    assert written[:, 2:].equal((written[:, 1:-1] + 1) % len(WORDS))
    assert (source.model.dtype, source.model.lm_head.weight.is_meta) == (torch.bfloat16, lazy)
    assert source.model.generation_config.no_repeat_ngram_size == 2


def test_text_is_kept_for_the_same_weights_and_seed_alone(tmp_path):
    with_tokenizer(tmp_path, zoo.llama)
    cache = tmp_path / "cache"

    def write(**options):
        source, said = load_model(str(tmp_path), lazy=True), []
        options["model_digest"] = HashingReader(source.model, reader_of(source.model, source.read)).model_digest()
        return ids(write_batches(source, 2, length=8, cache=cache, tell=said.append, **options)), "before" in said[0]

    first, _ = write()
    again, was_kept = write()
    assert was_kept and again.equal(first)
    [kept] = cache.iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    again, was_kept = write()
    assert not was_kept and again.equal(first)
    assert not write(seed=1)[0].equal(first)
    rewrite(tmp_path, lambda state: state | {"model.norm.weight": state["model.norm.weight"] + torch.eye(32)[7]})
    assert not write()[1]


def test_tokens_are_drawn_from_the_nucleus_in_proportion():
    logits = torch.tensor([0.05, 0.5, 0.15, 0.3]).log().expand(20_000, 4)
    counts = nucleus_sample(logits, torch.Generator().manual_seed(0), top_p=0.9).flatten().bincount()
    assert counts[0] == 0
    assert (counts / 20_000).tolist() == pytest.approx([0, 0.5 / 0.95, 0.15 / 0.95, 0.3 / 0.95], abs=0.01)


def test_other_models_are_told_to_add_data():
    with pytest.raises(QuantplanError, match="Add --data"):
        write_batches(load_model("tests.zoo:bert"), 2)


@pytest.mark.parametrize("make", [zoo.llama, zoo.gpt2, zoo.mixtral])
@pytest.mark.parametrize("room", [0, 20_000])
def test_a_model_that_finds_no_room_writes_the_same(make, room, tmp_path, monkeypatch):
    with_tokenizer(tmp_path, make)
    source = load_model(str(tmp_path), lazy=True)
    in_memory = ids(write_batches(source, 3, length=12))
    monkeypatch.setattr(on_demand, "MAX_BYTES_HELD", room)
    assert ids(write_batches(source, 3, length=12)).equal(in_memory)
    with runnable(source) as model, torch._C.DisableTorchFunction():
        assert sum(each.nbytes for each in model.parameters() if not each.isnan().any()) <= room


def test_a_chat_model_writes_both_sides_of_chats_in_its_template(tmp_path):
    template = "<s> {% for each in messages %}{{ each.role }} {{ each.content }} off {% endfor %}"
    source = with_tokenizer(tmp_path, counter, chat_template=template, eos_token="off")
    for text in sentences(write_batches(source, 6, length=300)):
        # Its words come in the order of the vocabulary, so each turn ends when it gets to "off".
        assert text.startswith("<s> user ") and len(text.split()) == 300
        assert "off assistant [UNK] the cat sat down dog ran off user" in text


def test_a_template_that_fails_is_told_of_and_the_text_is_plain(tmp_path):
    source, said = with_tokenizer(tmp_path, counter, chat_template="{{ raise_exception('No users.') }}"), []
    written = ids(write_batches(source, 2, length=9, tell=said.append))
    assert written[:, 1:].equal((written[:, :-1] + 1) % len(WORDS)) and "No users" in said[0]


def test_a_model_that_writes_to_its_weights_leaves_the_original_s_alone_or_is_refused(monkeypatch):
    model = zoo.Lambda(lambda self, x: x @ self.layer.weight.mul_(2), layer=torch.nn.Linear(4, 4))
    before, cpu = model.layer.weight.clone(), torch.device("cpu")
    with torch.no_grad(), on_demand.on_demand(model, None, cpu) as twin:
        assert twin(torch.eye(4)).equal(2 * before)
    assert model.layer.weight.equal(before)
    monkeypatch.setattr(on_demand, "MAX_BYTES_HELD", 0)
    with pytest.raises(QuantplanError, match="writes to its own"), on_demand.on_demand(model, None, cpu) as twin:
        twin(torch.eye(4))
