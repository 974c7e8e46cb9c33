import json
from pathlib import Path

import pytest

from quant.backends import patterns
from tests.backends.cases import bitsandbytes, compressor, shared

RECIPE = """\
quant_stage:
  quant_modifiers:
    SmoothQuantModifier:
      mappings:
        - [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"]
    QuantizationModifier:
      scheme: W8A8
      ignore:
        - lm_head
        - "re:\\ecvisual.*"
"""


@pytest.fixture
def check(cli):
    """Checks a file against a folder that holds a small Gemma 2's config, and no weights."""
    model, _ = shared("gemma2")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("model")

    def invoke(content, *options):
        text = json.dumps(content) if isinstance(content, dict) else content
        Path("file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return cli("check", "model", "file", "--no-weights", *options)

    return invoke


def test_reports_each_finding_with_its_line_and_fix(check):
    status, out, _ = check(RECIPE)
    assert status == 1
    assert "file, line 10: [no-match] 're:\\x1bcvisual.*'" in out
    assert "file, line 5: [smoothing]" in out
    assert "fix: Map them from model.layers.0.pre_feedforward_layernorm." in out
    assert out.endswith("2 findings in file.\n")


def test_findings_go_to_json(check):
    assert check(RECIPE, "--json", "result.json").status == 1
    result = json.loads(Path("result.json").read_text())
    assert [finding["kind"] for finding in result["findings"]] == ["no-match", "smoothing"]


def test_a_sound_file_passes(check):
    assert check(compressor(), "--as", "llm-compressor")[:2] == (0, "No findings in file.\n")


def test_a_kind_can_be_allowed(check):
    assert check(RECIPE, "--allow", "smoothing").status == 1
    assert check(RECIPE, "--allow", "smoothing", "--allow", "no-match").status == 0


def test_reads_a_whole_config_however_it_was_saved(check):
    config = {"model_type": "gemma2", "id2label": {"0": "😀"}, "quantization_config": bitsandbytes("down_proj")}
    status, out, _ = check(json.dumps(config, indent="\t").replace("\n", "\r\n").encode("utf-16"))
    assert status == 1 and "[tied] lm_head" in out


def test_checks_our_own_files(cli, check):
    assert cli("plan", "model", "--no-weights", "-o", "plan.yaml").status == 0
    assert cli("check", "model", "plan.yaml", "--no-weights").status == 0
    assert cli("check", "model", "w4a16", "--no-weights").status == 0
    status, out, _ = check("extends: int4\nrules:\n  - {match: fc, action: skip}\n")
    assert status == 1 and "line 3: [no-match] 'fc'" in out


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", (), "empty"),
        ('{"load_in_8bit": true', (), "not valid JSON"),
        ({"colour": "red"}, (), "no kind that is known"),
        ({"quant_method": "gptq", "bits": 4}, (), "is for 'gptq'"),
        ({"model_type": "llama"}, (), "no quantization_config"),
        ({"quantization_config": [1]}, (), "must be a mapping"),
        ({"a_stage": {"QuantizationModifier": {}}}, (), "no modifiers"),
        ({"llm_int8_skip_modules": "lm_head"}, (), "valid list"),
        ({"_type": "FqnToConfig", "_data": {"fqn_to_config": {"lm_head": 4}}}, (), "lm_head"),
        (compressor(ignore=["re:*.mlp"]), (), "not a regular expression"),
        (compressor(ignore=["re:((a{999}){999}){999}"]), (), "limit of 10000"),
        (compressor(), ("--as", "torchao"), "none of torchao's keys"),
        (compressor(), ("--as", "gguf"), "Unknown toolkit"),
        (compressor(), ("--allow", "heads"), "Did you mean 'head'"),
    ],
)
def test_bad_input_is_refused(check, content, options, words):
    status, out, err = check(content, *options)
    assert (status, out) == (2, "") and words in err


def test_a_runaway_pattern_is_stopped(check, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.01)
    status, _, err = check(compressor(ignore=[r"re:(.*)(.*)(.*)(.*)(.*)(.*)(.*)\1\2\3\4\5\6\7\s"]))
    assert status == 2 and "nested repeats" in err
