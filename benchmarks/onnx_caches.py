"""Writes small generating models of many families as ONNX folders, and reads their tokens one by one through the cache.

python -m benchmarks.onnx_caches [MODEL_TYPE ...]
"""

import logging
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import quant
from benchmarks.small_models import small_config, stirred
from quant.sources.models.config_examples import example_for
from quant.writers.onnx.decoding import Decoder
from quant.writers.onnx.feeding import opened

FAMILIES = """
bloom falcon gemma2 gemma3_text gpt2 gpt_bigcode gpt_neo gpt_neox gptj llama mistral opt phi3 qwen3
bart moonshine t5 whisper mamba mpt
""".split()  # noqa: SIM905
HEADS = (transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForSpeechSeq2Seq)
WINDOW, TOKENS = 6, 21  # so that the window slides


def build(model_type: str) -> nn.Module:
    config = small_config(model_type)
    if getattr(config, "sliding_window", None):
        config.sliding_window = WINDOW
    heads = HEADS if config.is_encoder_decoder else [transformers.AutoModelForCausalLM]
    return stirred(next(head for head in heads if type(config) in head._model_mapping).from_config(config))


def random_batch(example: dict[str, Tensor], rows: int) -> dict[str, Tensor]:
    def like(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return torch.randn(rows, *tensor.shape[1:])
        return torch.ones(rows, TOKENS).long() if "mask" in name else torch.randint(5, 100, (rows, TOKENS))

    return {name: like(name, tensor) for name, tensor in example.items()}


def measure(model_type: str, folder: Path) -> str:
    model = build(model_type)
    example = example_for(model)
    outcome = quant.quantize(model, [random_batch(example, 8)], folder, format="onnx", check=False)
    decoder, batch = opened(folder), random_batch(example, 3)
    if not isinstance(decoder, Decoder):
        return " ".join(outcome.warnings)
    own = {decoder.prompt_name} if decoder.encoder else batch.keys()
    first = decoder.start(**{name: each[:, :1] if name in own else each for name, each in batch.items()})
    stepped = torch.cat([first, *map(decoder.step, batch[decoder.prompt_name][:, 1:].split(1, 1))], 1)
    gaps = [(stepped - each).norm() / each.norm() for each in (decoder.start(**batch), model(**batch).logits.detach())]
    return f"{gaps[0]:.1e} from the file without its cache, {gaps[1]:.1%} from the float model"


def main() -> None:
    logging.disable(logging.WARNING)
    for model_type in sys.argv[1:] or FAMILIES:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            print(f"{model_type:14}{measure(model_type, Path(folder, 'out'))}", flush=True)


if __name__ == "__main__":
    main()
