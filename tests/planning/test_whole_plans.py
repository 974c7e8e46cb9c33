"""A plan that was cut short, or that other versions of a library made."""

from pathlib import Path

import pytest
import transformers
import yaml

import quant
from quant.plans.document import parse_document
from quant.plans.plan import plan_from
from tests import zoo

RELEASED = (Path(__file__).parents[1] / "samples" / "plan-1.yaml").read_text()


def read(text):
    return plan_from(parse_document(text, "plan.yaml"))


def test_a_plan_cut_anywhere_is_refused():
    text = read(RELEASED).to_yaml()
    assert read(text.replace("\n", "\r\n").strip()) == read(RELEASED)
    for end in range(0, len(text) - 1, 13):
        with pytest.raises(quant.QuantplanError):
            read(text[:end])


def test_a_released_plan_cut_among_its_layers_is_refused():
    last = list(read(RELEASED).layers)[-1]
    with pytest.raises(quant.QuantplanError, match="cut short"):
        read(RELEASED[: RELEASED.index(f"\n  {last}:")])


@pytest.mark.parametrize("text", [RELEASED, read(RELEASED).to_yaml()], ids=["released", "new"])
def test_a_plan_trimmed_on_purpose_opens(text):
    first, second, *rest = read(text).layers
    by_hand = text[: text.index(f"\n  {first}:")] + text[text.index(f"\n  {second}:") :]
    data = yaml.safe_load(text)
    del data["layers"][first]
    by_program = yaml.safe_dump({key: data[key] for key in ("format", "totals", "layers")}, sort_keys=False)
    assert list(read(by_hand).layers) == list(read(by_program).layers) == [second, *rest]


def test_another_version_is_named_when_the_plan_does_not_fit():
    model, example = zoo.llama(num_hidden_layers=1)
    plan = read(quant.make_plan(model, example, "w8a8").to_yaml())
    assert plan.model.libraries == {"transformers": transformers.__version__}
    plan.model.libraries["transformers"] = "4.40.0"
    quant.prepare(model, plan, example)
    model.model.layers[0].feed_forward = model.model.layers[0]._modules.pop("mlp")
    with pytest.raises(quant.QuantplanError, match=f"transformers 4.40.0, and this is {transformers.__version__}"):
        quant.prepare(model, plan, example)
