import pytest

import quant
from benchmarks.small_models import from_transformers
from quant.sources.models.config_examples import example_for


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "inputs", "tower"),
    [
        ("llama", "input_ids attention_mask", None),
        ("t5", "input_ids attention_mask decoder_input_ids", "input_ids"),
        ("vit", "pixel_values", None),
        ("wav2vec2", "input_values", None),
        ("whisper", "input_features decoder_input_ids", "input_features"),
        ("llava", "input_ids pixel_values attention_mask", "pixel_values"),
    ],
)
def test_the_config_gives_an_input_that_reaches_every_layer(model_type, inputs, tower):
    model, example = from_transformers(model_type)
    assert list(example) == inputs.split()
    plan = quant.make_plan(model, example, frontend="eager")
    assert plan.model.never_ran == []
    assert tower in {layer.tower for layer in plan.layers.values()}
    without_weights = example_for(model.to("meta"))
    assert {name: t.shape for name, t in without_weights.items()} == {name: t.shape for name, t in example.items()}
