"""Fetching and running llama.cpp's converter. Most tests have a stand-in for it, and the families the real one."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import quant
from quant import QuantplanError
from quant.execution.weight_store import reader_of
from quant.sources.models.loading import load_model
from quant.writers.gguf.converter import checkout
from quant.writers.gguf.converter.model_folder import ModelFolder
from tests import llama_cpp, multimodal, zoo
from tests.llama_cpp import needs_binding, needs_converter, read, stand_in_checkout
from tests.marks import needs_current_loader
from tests.pipeline.formats import language_model, windows
from tests.sources.support import rewrite, save_gpt_oss, with_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
NEAREST = {"extends": "gguf", "weights": {"rounding": "nearest"}, "rules": [{"role": "last", "action": "skip"}]}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is in the folder `model`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    made = language_model()
    with_tokenizer(tmp_path / "model", lambda: (made,))
    return made


def quantize(**options):
    return quant.quantize("model", None, "out.gguf", NEAREST, **{"check": False, "cache": "cache"} | options)


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def upstream(model, monkeypatch):
    """A repository that has moved on from the pinned commit, to a converter that fails."""
    folder = stand_in_checkout("upstream", model)
    for step in (["init"], ["add", "."], ["commit", "-m", "good"]):
        git(folder, *step)
    monkeypatch.setattr(checkout, "REPOSITORY", folder.as_uri())
    monkeypatch.setattr(checkout, "COMMIT", git(folder, "rev-parse", "HEAD"))
    (folder / "convert_hf_to_gguf.py").write_text("raise SystemExit(1)")
    git(folder, "commit", "-am", "bad")
    return folder


def test_the_pinned_commit_is_fetched_once_and_again_only_if_it_was_changed(upstream):
    def fetches():
        told = []
        assert quantize(tell=told.append).path.is_file()
        return [text for text in told if text.startswith(f"Fetching llama.cpp's converter from {upstream.as_uri()}")]

    assert checkout.COMMIT in fetches()[0] and not fetches()
    [script] = Path("cache").glob("*/convert_hf_to_gguf.py")
    script.with_name("shutil.py").write_text("raise SystemExit(1)")
    assert fetches()
    script.write_text("raise SystemExit(1)")
    assert fetches() and not fetches()


def test_a_repository_without_the_commit_gives_a_cause_and_leaves_nothing(upstream, monkeypatch):
    monkeypatch.setattr(checkout, "COMMIT", "1" * 40)
    with pytest.raises(QuantplanError, match=r"Cannot fetch llama\.cpp's converter \(fatal: .*--converter"):
        quantize()
    assert not os.listdir("cache") and not Path("upstream.log").exists()


def test_the_option_wins_over_the_variable_and_the_base_goes(model, monkeypatch, tmp_path):
    stand_in_checkout("mine", model)
    monkeypatch.setenv("LLAMA_CPP", "model")
    with pytest.raises(QuantplanError, match=r"\$LLAMA_CPP is model, which has no convert_hf_to_gguf.py"):
        quantize()
    assert read(quantize(converter="mine").path)["blk.0.ffn_down.weight"][0] == "Q4_K"
    assert Path("mine.log").read_text().split() == ["--vocab-only", "all"]
    assert sorted(os.listdir(tmp_path)) == ["mine", "mine.log", "model", "out.gguf", "out.plan.yaml"]


def test_ctrl_c_leaves_no_base(model, monkeypatch, tmp_path):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("quant.writers.gguf.GgufWriter.write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(converter=stand_in_checkout("mine", model))
    assert [path.parent.name for path in tmp_path.rglob("*.gguf")] == ["mine"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ValueError(f'Can not map a tensor of {model}')", r"\(ValueError: Can not map a tensor of model\)"),
        ("assert len(sys.argv) == 0", r"AssertionError at `assert len\(sys.argv\) == 0`"),
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
        ("import no_such_package", "no_such_package.*Install"),
        (
            "import atexit; atexit.register(print, 'Writing:  5%|# |'); raise OSError('Full')",
            r"Full\). Check that the disk",
        ),
        ("sys.exit(0)", "wrote nothing"),
    ],
)
def test_a_failure_is_one_line(model, code, cause, tmp_path):
    with pytest.raises(QuantplanError, match=f"^llama.cpp's converter failed on model .*{cause}") as refusal:
        quantize(converter=stand_in_checkout("mine", model, code))
    assert "\n" not in str(refusal.value) and not list(tmp_path.glob("*out*"))


def test_an_unknown_model_and_a_small_disk_are_refused_before_the_weights_are_needed(model, monkeypatch):
    os.remove("model/model.safetensors")
    converter = stand_in_checkout("mine", model, "sys.exit('ERROR:hf-to-gguf:Model Llama is not supported')")
    with pytest.raises(QuantplanError, match=r"does not know model \(Model Llama is not supported\)"):
        quantize(converter=converter)
    base_bytes = 2 * sum(each.numel() for each in model.parameters())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=base_bytes))
    with pytest.raises(QuantplanError, match=r"This needs about .* free"):
        quantize(converter=converter)


def test_an_embedder_whose_dense_module_the_converter_drops_is_refused(model):
    Path("model/modules.json").write_text(
        json.dumps([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}])
    )
    with pytest.raises(QuantplanError, match="has left out 2_Dense"):
        quantize(converter=stand_in_checkout("mine", model))
    assert "--sentence-transformers-dense-modules" in Path("mine.log").read_text()


def test_a_model_without_a_tokenizer_is_refused(model):
    with pytest.raises(QuantplanError, match="holds a tokenizer, and LlamaForCausalLM comes with none"):
        quant.quantize(model, windows(), "out.gguf", converter=stand_in_checkout("mine", model))


def laid_out(name, parent, **options):
    source = load_model(str(name), lazy=True, **options)
    folder = ModelFolder(parent, source)
    folder.add_weights(reader_of(source.model, source.read))
    return folder.path


def adapted(base, folder, **settings):
    model = type(load_model(str(base)).model).from_pretrained(base, **settings)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(folder)
    return tuned


def test_a_checkpoint_is_linked_and_an_adapter_is_merged(model, tmp_path):
    [weights] = laid_out("model", tmp_path / "a").glob("*.safetensors")
    assert weights.samefile("model/model.safetensors")
    expected = adapted(tmp_path / "model", "adapter").merge_and_unload().state_dict()
    folder = laid_out("adapter", tmp_path / "b")
    torch.testing.assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected)
    texts = [path.read_text() for path in folder.iterdir() if path.suffix in (".json", ".md")]
    assert folder.name == "adapter" and not any(str(tmp_path) in text for text in texts)


@needs_current_loader
def test_under_an_adapter_mxfp4_experts_and_a_draft_block_stay_as_they_are(tmp_path):
    stored = save_gpt_oss(tmp_path / "gpt-oss")
    adapted(tmp_path / "gpt-oss", tmp_path / "one", quantization_config=transformers.Mxfp4Config(dequantize=True))
    found = load_file(laid_out(tmp_path / "one", tmp_path / "a") / "model.safetensors")
    assert found.keys() == stored.keys() and all(
        found[name].equal(stored[name]) for name in stored if "experts" in name
    )

    draft = multimodal.save("qwen3_5", tmp_path / "qwen")
    adapted(tmp_path / "qwen", tmp_path / "two")
    found = load_file(laid_out(tmp_path / "two", tmp_path / "b") / "model.safetensors")
    assert found.keys() == load_file(tmp_path / "qwen" / "model.safetensors").keys()
    assert all(found[name].equal(each) for name, each in draft.items())

    text_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "qwen")
    peft.get_peft_model(text_model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "three")
    assert draft.keys() <= load_file(laid_out(tmp_path / "three", tmp_path / "c") / "model.safetensors").keys()


def test_the_converter_gets_no_old_masks_and_no_code_that_is_not_trusted(tmp_path):
    with_tokenizer(source := tmp_path / "gpt2", zoo.gpt2)
    rewrite(source, lambda state: state | {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    (source / "tokenization_mine.py").write_text("raise SystemExit")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": ["someone/else--tokenization.Theirs", None]}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    folder = laid_out(source, tmp_path / "a")
    assert not list(folder.glob("*.py")) and "auto_map" not in (folder / "tokenizer_config.json").read_text()
    assert "transformer.h.0.attn.bias" not in load_file(folder / "model.safetensors")


@needs_current_loader
def test_towers_become_one_mmproj_file_for_all_sizes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    multimodal.save("gemma3", Path("model"))
    text = load_model("model").model.model.language_model
    names = {f"blk.{name.removeprefix('layers.')}": each.detach() for name, each in text.named_parameters()}
    converter = stand_in_checkout("mine", language_model())
    llama_cpp.write_base(converter / "base.gguf", language_model(), "llama", tensors=names)

    def files(sizes=("1MB", "2MB"), **options):
        options = {"size": sizes, "card": "out/README.md", "check": False} | (options or {"converter": converter})
        quant.quantize("model", windows(4), "out/m-{size}.gguf", cache=False, **options)
        return sorted(path.name for path in Path("out").glob("*.gguf"))

    assert files() == files() == ["m-1MB.gguf", "m-2MB.gguf", "mmproj-m-F16.gguf"]
    assert Path("mine.log").read_text().split()[:3] == ["--vocab-only", "all", "--mmproj"]
    assert "llama-server -m ./m-2MB.gguf --mmproj ./mmproj-m-F16.gguf" in Path("out/README.md").read_text()
    assert files(["1MB"], base=converter / "base.gguf") == files(["2MB"]) == files()
    llama_cpp.write_base(converter / "base.gguf", language_model(), "llama", torch.float32, names)
    with pytest.raises(QuantplanError, match=r"is another model's, and m-1MB\.gguf needs it"):
        files(["2MB"])
    assert len(files()) == 3
    Path("out/mmproj-m-F16.gguf").write_text("my own")
    with pytest.raises(QuantplanError, match=r"holds mmproj-m-F16\.gguf"):
        files()


@needs_converter
@needs_binding
@needs_current_loader
@pytest.mark.parametrize(
    "family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gpt_oss", "falcon_h1", "mamba2"]
)
def test_through_the_real_converter_llama_cpp_gives_the_prepared_model_s_logits(family, tmp_path):
    from benchmarks.gguf_families import judge

    share, outcome = judge(family, tmp_path)
    types = {tensor.name: tensor.tensor_type.name for tensor in llama_cpp.gguf.GGUFReader(outcome.path).tensors}
    assert share < 0.15 and not outcome.warnings and not {"Q8_0", "F16"} & set(types.values())
    assert ("blk.2.nextn.eh_proj.weight" in types) == (family == "qwen3_5_text")
    assert (types.get("blk.0.ffn_up_exps.weight") == "MXFP4") == (family == "gpt_oss")
