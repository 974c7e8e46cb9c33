"""The model card, as the hub's own reader, a Markdown parser and a shell take it."""

import subprocess
from pathlib import Path

import peft
import pytest
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image

import quant
from quant import QuantplanError
from quant.sources.models.repository import Repository
from tests.pipeline.formats import FORMATS, data_for, language_model, model_for, options_for, windows, written_as
from tests.sources.support import with_tokenizer
from tests.stand_ins import running_text

pytestmark = pytest.mark.filterwarnings("ignore")


def tokens_of(card):
    return MarkdownIt().enable("table").parse(ModelCard.load(card).text)


def texts_of(card):
    inlines = (token.children for token in tokens_of(card) if token.type == "inline")
    return ["".join(child.content for child in children) for children in inlines]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_its_figures_its_chart_and_code_that_runs(format, tmp_path, monkeypatch):
    model, batches, is_folder = model_for(format), data_for(format), "." not in FORMATS[format]
    card = tmp_path / ("out/README.md" if is_folder else "README.md")
    recipe = "vllm-w8a16" if format == "compressed-tensors" else None
    outcome = written_as(format, model, batches, tmp_path, recipe=recipe, card=None if is_folder else card)
    texts, front = texts_of(card), ModelCard.load(card).data
    assert {format, "quantplan"} <= set(front.tags) and front.base_model is None
    assert outcome.rows()["KL"] in texts and any(f"({outcome.size:,} bytes)" in text for text in texts)
    assert str(tmp_path) not in card.read_text()
    [image] = [child for token in tokens_of(card) for child in token.children or () if child.type == "image"]
    assert Image.open(card.with_name(image.attrs["src"])).width > 400

    monkeypatch.chdir(card.parent)
    blocks = [token for token in tokens_of(card) if token.type == "fence"]
    for block in blocks:
        if block.info == "python":
            exec(block.content, {"model": model, "example": batches[0]})
    assert blocks


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """A model that is served as org/base, and an adapter for it in a folder."""
    monkeypatch.chdir(tmp_path)
    with_tokenizer(home := tmp_path / "hub", lambda: (language_model(),))
    front = f"license: other\nlicense_name: mine\nlicense_link: LICENSE\nlanguage: [en, no]\nbase_model: {tmp_path}"
    (home / "README.md").write_bytes(f"\ufeff---\n{front}\n---\nThe base's own words".replace("\n", "\r\n").encode())
    fetch = Repository._fetch
    monkeypatch.setattr(
        Repository, "_fetch", lambda self, name: fetch(Repository(str(home)) if self.name == "org/base" else self, name)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(home)
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained("tuned")
    config = Path("tuned/adapter_config.json")
    config.write_text(config.read_text().replace(str(home), "org/base"))


@pytest.mark.parametrize(("name", "relation"), [("org/base", "quantized"), ("tuned", "finetune")])
def test_the_front_matter_has_the_base_and_its_licence(on_hub, name, relation, tmp_path):
    quant.quantize(name, windows(3), "out", check=False)
    front = ModelCard.load("out/README.md").data
    assert (front.base_model, front.base_model_relation, front.language) == ("org/base", relation, ["en", "no"])
    assert (front.license, front.license_name) == ("other", "mine")
    assert front.license_link == "https://huggingface.co/org/base/blob/main/LICENSE"
    text = Path("out/README.md").read_text()
    assert str(tmp_path) not in text and "own words" not in text and "was not measured" in text


@pytest.mark.parametrize(("parent", "expected"), [("org/base", "org/base"), ("outputs/run-7", None)])
def test_a_folder_s_own_parent_is_named_only_if_it_is_known_to_be_on_the_hub(parent, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (tmp_path / "models--org--base").mkdir()
    with_tokenizer(tmp_path / "model", lambda: (language_model(),))
    (tmp_path / "model" / "README.md").write_text(f"---\nbase_model: {parent}\n---\n")
    quant.quantize(str(tmp_path / "model"), windows(3), tmp_path / "out", check=False)
    assert ModelCard.load(tmp_path / "out" / "README.md").data.base_model == expected


def test_names_stay_text_and_the_data_stays_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, model = "<b>a|b *c* [d](e) ``` $(touch x) 'f' _g_ &amp;", language_model()
    with_tokenizer(tmp_path / name, lambda: (model,))
    running_text(tmp_path / "patients.txt")
    options = options_for("gguf", model, tmp_path) | {"output": f"-{name}.gguf", "samples": 4, "length": 8}
    quant.quantize(str(tmp_path / name), "patients.txt", card="README.md", check=False, **options)

    texts, tokens, raw = texts_of("README.md"), tokens_of("README.md"), Path("README.md").read_text()
    assert f"{name}, quantized" in texts and f"-{name}.gguf" in texts
    assert not [each for token in tokens for each in (token, *(token.children or ())) if "html" in each.type]
    assert "patients" not in raw and str(tmp_path) not in raw and "(32 tokens) of the publisher's own data" in raw
    programs = "".join(f'{each}() {{ printf "%s\\n" "$@"; }}\n' for each in ("llama-cli", "llama-server", "ollama"))
    script = programs + "".join(token.content for token in tokens if token.type == "fence")
    arguments = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()
    assert arguments[:2] == ["-m", f"./-{name}.gguf"] and not Path("x").exists()
    assert Path("Modelfile").read_text() == f"FROM ./-{name}.gguf\n"


def test_a_card_or_a_picture_of_the_user_s_stays(tmp_path):
    model, batches = language_model(), windows(3)
    outcome = written_as("quantplan", model, batches, tmp_path)
    (outcome.path / "README.md").write_text("My own card")
    written_as("quantplan", model, batches, tmp_path)
    assert (outcome.path / "README.md").read_text() == "My own card"

    (tmp_path / "card-chart.png").write_text("My own picture")
    with pytest.raises(QuantplanError, match=r"card-chart\.png for the card"):
        written_as("gguf", model, batches, tmp_path, card=tmp_path / "card.md")
