"""Detectors, mobile networks and generation on ONNX Runtime: does the file run, how close is it, and how fast?

python -m benchmarks.onnx_tasks --images DIR [--sounds DIR] [--text FILE] CASE ...

`yolov8n` needs `ultralytics`, which is AGPL and no dependency: put it on PYTHONPATH for this run only.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import torch
import torchvision
from onnxruntime import quantization as theirs
from torch import Tensor, nn

import quant
from quant.onnx.check import export_float
from quant.onnx.decoding import Decoder
from quant.onnx.session import Session
from quant.onnx.timing import relative_times
from quant.onnx.writer import Settings
from quant.sources.data import read_batches
from quant.sources.models import load_model

# With each one's image size. Their weights are random.
TORCHVISION = {
    "mobilenet_v2": 224,
    "mobilenet_v3_small": 224,
    "mobilenet_v3_large": 224,
    "efficientnet_b0": 224,
    "lraspp_mobilenet_v3_large": 512,
    "ssdlite320_mobilenet_v3_large": 320,
    "retinanet_resnet50_fpn": 320,
    "fasterrcnn_mobilenet_v3_large_320_fpn": 320,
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
    if name.startswith("retinanet"):
        settings |= {"min_size": side, "max_size": side, "score_thresh": 0.01}
    batches = images(arguments.images, side, 4)
    model = with_live_norms(torchvision.models.get_model(name, **settings), torch.cat(batches))
    outcome = quant.quantize(model, batches, folder / "model.onnx", "onnx-cnn", dynamic_axes={"*": []})
    print(outcome, f"\nquantized        {outcome.plan.totals.quantized} of {outcome.plan.totals.layers} layers")


def yolo(arguments: argparse.Namespace, folder: Path) -> None:
    from ultralytics.nn.tasks import DetectionModel

    *batches, unseen = images(arguments.images, 640, 3)
    model = with_live_norms(DetectionModel("yolov8n.yaml", verbose=False), torch.cat(batches))
    paths = [folder / f"{name}.onnx" for name in ("float", "theirs", "ours")]
    quant.quantize(model, batches, paths[2], "onnx-cnn", outputs=["output.0"], check=False)
    export_float(model, unseen, paths[0], Settings(outputs=["output.0"]))

    class Reader(theirs.CalibrationDataReader):
        feeds = ({"x": batch.numpy()} for batch in batches)

        def get_next(self) -> dict | None:
            return next(self.feeds, None)

    theirs.quantize_static(paths[0], paths[1], Reader(), activation_type=theirs.QuantType.QUInt8, per_channel=True)
    sessions = [Session(path) for path in paths]
    times = relative_times(sessions, [lambda session: session(unseen)], 12)
    expected = sessions[0](unseen)[0]
    for path, session, time in zip(paths, sessions, times, strict=True):
        gap = session(unseen)[0] - expected
        scores, boxes = gap[:, 4:].norm() / expected[:, 4:].norm(), gap[:, :4].abs().mean()
        print(f"{path.stem:8}time {time:.3f}, scores {scores:.1%} off, boxes {boxes:.2f} pixels off")
    print(f"ours takes {times[2] / times[1]:.2f} of their time")


def whisper(arguments: argparse.Namespace, folder: Path) -> None:
    from transformers import AutoTokenizer

    source = load_model("openai/whisper-tiny")
    model, tokenizer = source.model, AutoTokenizer.from_pretrained(source.name)
    quant.quantize(source, arguments.sounds / "calib", folder / "out", format="onnx", check=False, tell=print)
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
    same = 0
    for clip in clips:
        expected, found = (tokenizer.decode(run(clip), skip_special_tokens=True) for run in (in_torch, in_onnx))
        same += expected == found
        if expected != found:
            print(f"float:{expected}\nours: {found}")
    time = relative_times([in_torch, in_onnx], [lambda run, clip=clip: run(clip) for clip in clips], 5)[1]
    print(f"{same} of {len(clips)} transcripts are float's, in {time:.2f} of generate()'s time")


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
    "yolov8n": yolo,
    "whisper": whisper,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--sounds", type=Path, help="a folder with English speech in calib/ and eval/")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--samples", type=int, default=32)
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
