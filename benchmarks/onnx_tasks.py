"""Mobile networks and generation on ONNX Runtime: does the file run, how close is it, and how fast?

python -m benchmarks.onnx_tasks [--images DIR] [--sounds DIR] [--text FILE] CASE ...
"""

import argparse
import logging
import re
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torchvision
from torch import Tensor, nn

import quant
from quant.sources.data.reading import read_batches
from quant.sources.models.loading import load_model
from quant.writers.onnx.decoding import Decoder
from quant.writers.onnx.timing import relative_times

# With each one's image size. Their weights are random.
TORCHVISION = {
    "mobilenet_v2": 224,
    "mobilenet_v3_small": 224,
    "mobilenet_v3_large": 224,
    "efficientnet_b0": 224,
    "lraspp_mobilenet_v3_large": 512,
}
DECODERS = {"distilgpt2": "distilbert/distilgpt2", "t5": "google-t5/t5-small"}
TOKENS = 24


def images(folder: Path, side: int, count: int) -> list[Tensor]:
    files = sorted(folder.iterdir())[:count]
    pixels = (torchvision.io.decode_image(str(file), "RGB")[None] / 255 for file in files)
    return [nn.functional.interpolate(each, (side, side), mode="bilinear") for each in pixels]


def with_live_norms(model: nn.Module, batch: Tensor) -> nn.Module:
    """With random weights the signal would die away, so each BatchNorm gets the statistics of real images."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    with torch.no_grad():
        model(batch)
    return model.eval()


def vision(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    side = TORCHVISION[name]
    settings = {"weights_backbone": None} if name not in torchvision.models.list_models(torchvision.models) else {}
    batches = images(arguments.images, side, 4)
    model = with_live_norms(torchvision.models.get_model(name, **settings), torch.cat(batches))
    outcome = quant.quantize(model, batches, folder / "model.onnx", "onnx-cnn", dynamic_axes={"*": []})
    print(outcome, f"\nquantized        {outcome.plan.totals.quantized} of {outcome.plan.totals.layers} layers")


def words(transcript: str) -> list[str]:
    return re.findall(r"[\w']+", transcript.lower())


def whisper(arguments: argparse.Namespace, folder: Path) -> None:
    from transformers import AutoTokenizer

    source = load_model("openai/whisper-tiny")
    model, tokenizer = source.model, AutoTokenizer.from_pretrained(source.name)
    settings = {"format": "onnx", "max_time": arguments.max_time, "check": False, "cache": False, "tell": print}
    print(quant.quantize(source, arguments.sounds / "calib", folder / "out", **settings))
    decoder, config = Decoder(folder / "out"), model.generation_config
    prompt = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])

    def in_torch(features: Tensor) -> list[int]:
        return model.generate(features, language="en", task="transcribe")[0].tolist()

    def in_onnx(features: Tensor) -> list[int]:
        logits = decoder.start(input_features=features, decoder_input_ids=torch.tensor([prompt]))[0, -1]
        logits[config.begin_suppress_tokens] = -torch.inf
        tokens: list[int] = []
        while len(tokens) < config.max_length - len(prompt):
            logits[config.suppress_tokens] = -torch.inf
            if (token := int(logits.argmax())) == config.eos_token_id:
                break
            tokens.append(token)
            logits = decoder.step(torch.tensor([[token]]))[0, -1]
        return tokens

    batches = read_batches(str(arguments.sounds / "eval"), source, arguments.samples)
    clips = [clip for batch in batches for clip in batch["input_features"].split(1)]
    same = same_words = 0
    for clip in clips:
        expected, found = (tokenizer.decode(run(clip), skip_special_tokens=True) for run in (in_torch, in_onnx))
        same += expected == found
        same_words += words(expected) == words(found)
        if expected != found:
            print(f"float:{expected}\nours: {found}")
    time = median(relative_times([in_torch, in_onnx], [lambda run, clip=clip: run(clip)], 1)[1] for clip in clips)
    print(f"{same} of {len(clips)} transcripts are float's, and {same_words} have its words")
    print(f"{time:.2f} of generate()'s time")


def decoding(name: str, arguments: argparse.Namespace, folder: Path) -> None:
    """Token by token through the cache, against reading all tokens anew at each step."""
    source = load_model(DECODERS[name])
    batches = read_batches(str(arguments.text), source, 8, length=128)
    batches = [
        {key: row[None] for key, row in zip(batch, rows, strict=True)}
        for batch in batches
        for rows in zip(*batch.values(), strict=True)
    ]
    quant.quantize(source, batches[:4], folder / "out", format="onnx", check=False)
    decoder, same = Decoder(folder / "out"), 0
    for batch in batches[4:]:
        inputs = {"input_ids": batch["input_ids"][:, :16]}
        if decoder.encoder:
            inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"])}
            inputs |= {"decoder_input_ids": batch["decoder_input_ids"][:, :1]}
        cached, prompt = decoder.generate(TOKENS, **inputs), inputs[decoder.prompt_name]
        whole = decoder.start(**inputs | {decoder.prompt_name: torch.cat([prompt, cached[:, :-1]], 1)})
        same += int((whole[:, -TOKENS:].argmax(-1) == cached).sum())
    print(f"{same} of {TOKENS * len(batches[4:])} tokens are the same with the cache and without")


CASES = {
    **{name: partial(vision, name) for name in TORCHVISION},
    **{name: partial(decoding, name) for name in DECODERS},
    "whisper": whisper,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--sounds", type=Path, help="a folder with English speech in calib/ and eval/")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--max-time", type=float, help="tunes Whisper to this share of the float ONNX model's time")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for name in arguments.cases:
        print(f"\n{name}", flush=True)
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](arguments, Path(folder))


if __name__ == "__main__":
    main()
