import numpy as np
import pytest

import quant

MODEL = "tests.zoo:residual"


@pytest.fixture(autouse=True)
def data(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    np.savez("data.npz", np.random.default_rng(0).normal(size=(12, 3, 8, 8)))
    np.savez("one.npz", np.ones((1, 3, 8, 8)))


def test_writes_a_plan_that_the_other_commands_take(cli, tmp_path):
    status, out, err = cli("tune", MODEL, "--data", "data.npz", "--weight-bits", 4, "-o", "plan.yaml")
    assert (status, "Wrote plan.yaml" in err) == (0, True)
    measured = quant.load_plan("plan.yaml").measured
    assert measured.tuned.damage <= measured.uniform.damage
    assert f"tuned    {measured.tuned.weight_bits:.2f}" in out
    assert "measured" in cli("explain", "plan.yaml", "b").out
    assert cli("apply", MODEL, "--plan", "plan.yaml", "--data", "data.npz", "-o", "saved").status == 0
    assert len(list((tmp_path / "cache" / "quantplan").iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "exactly one goal"),
        (["--weight-bits", 1.5], "nearest possible is 2."),
        (["--max-kl", 1, "--data", "one.npz"], "at least two samples"),
        (["--max-kl", 1, "--device", "cuda:99"], "Cannot use the device"),
        (["--max-kl", 1, "--data", "missing"], "no file or folder missing"),
    ],
)
def test_bad_input_leaves_an_earlier_plan_alone(cli, tmp_path, arguments, message):
    (tmp_path / "plan.yaml").write_text("earlier")
    data = [] if "--data" in arguments else ["--data", "data.npz"]
    status, _, err = cli("tune", MODEL, *data, "-o", "plan.yaml", *arguments)
    assert (status, message in err, (tmp_path / "plan.yaml").read_text()) == (2, True, "earlier")
