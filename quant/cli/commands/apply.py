import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from analyzer import QuantplanError
from analyzer.passes.blind_spots import listed

from ...files import check_writable
from ...onnx.export import check_exportable
from ...planning.plan import Plan, load_plan
from ...planning.summary import in_bytes
from ..console import note, say, warn
from ..options import ModelOptions, takes_model

if TYPE_CHECKING:
    from ...evaluation import Evaluation
    from ...onnx.check import Check
    from ...sources.models import Source

_MIN_SAMPLES_TO_SET_SOME_ASIDE = 12


@takes_model
def command(
    model: ModelOptions,
    plan_path: Annotated[Path, Option("--plan", help="The plan to carry out.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FOLDER|model.onnx", help="Where the result goes.")],
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="A folder of images, a file of text or arrays, or file.py:factory."),
    ] = None,
    samples: Annotated[int, Option(min=1, help="How many to calibrate on. Half as many more check the result.")] = 64,
    show_transforms: Annotated[bool, Option("--show-transforms", help="Show what each transform changed.")] = False,
) -> None:
    """Quantize a model as its plan says, write it, and measure the result."""
    plan, to_onnx = load_plan(plan_path), output.suffix.lower() == ".onnx"
    check_writable(output)
    if to_onnx:
        check_exportable(plan)
    if data is None and (names := _in_need_of_data(plan)):
        raise QuantplanError(f"The plan needs calibration data, for {listed(names)}. Add --data.")

    from ... import runtime
    from ...evaluation import evaluate
    from ...onnx import export_onnx
    from ...runtime.storage import FILES, check_folder
    from ...sources.data import read_batches
    from ...transforms import ConstantDiffer, GraphDiffer, Summary, Timing, Verifier

    if not to_onnx:
        check_folder(output)
    source = model.load(weights_matter=True)

    instruments = [each() for each in (Summary, Timing, Verifier, GraphDiffer, ConstantDiffer)]
    prepared = runtime.prepare(source.model, plan, source.example, instruments=instruments if show_transforms else ())
    if show_transforms:
        say("\n\n".join(map(str, instruments)) + "\n" if plan.transforms else "The plan has no transforms.\n")
    batches = read_batches(data, source, samples + (samples + 1) // 2) if data else []
    calibration, checked, origin = _split(batches, samples, source.example)
    example = _sized_as(batches, source) if to_onnx else source.example
    with _showing_warnings():
        if calibration:
            runtime.calibrate(prepared, calibration)
        if to_onnx:
            export_onnx(prepared, example, output)
        else:
            runtime.save(prepared, output)
    note(f"Wrote {output}. Checking it on {origin}.")
    if to_onnx:
        from ...onnx.check import check_export

        _show_check(check_export(output, source.model, plan, example, checked))
    else:
        size = sum((output / name).stat().st_size for name in FILES)
        fidelity = evaluate(source.model, prepared, checked)
        _show(fidelity, {"size": _against_float(size, plan.totals.bytes_before)})


@contextmanager
def _showing_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("default", module=r"quant\.")
        warnings.showwarning = lambda message, *_: warn(str(message))  # type: ignore[assignment]
        yield


def _in_need_of_data(plan: Plan) -> list[str]:
    layers = {name: layer for name, layer in plan.layers.items() if layer.quantized}
    inputs = [(name, layer.input) for name, layer in layers.items() if layer.kind != "embedding"]
    inputs += [(name, each.input) for name, p in plan.matmuls.items() if p.quantized for each in (p.left, p.right)]
    return [
        *(name for name, spec in inputs if spec and (spec.mode == "static" or spec.balance)),
        *(name for name, layer in layers.items() if layer.weight and layer.weight.rounding == "gptq"),
        *(record.name for record in plan.transforms if record.name == "smooth"),
    ]


def _split(batches: list[Any], samples: int, example: Any) -> tuple[list[Any], list[Any], str]:
    """Batches to calibrate on, batches to check on, and what the latter are."""
    from analyzer.capture.inputs import read_example, sample_count

    if not batches:
        return [], [example], "the example alone; add --data for figures that mean more"
    count = sum(sample_count(read_example(batch)) for batch in batches)
    if len(batches) < 2 or count <= min(samples, _MIN_SAMPLES_TO_SET_SOME_ASIDE):
        return batches, batches, "the calibration data, as there is too little to set some aside"
    aside = batches[1::3]
    return [batch for index, batch in enumerate(batches) if index % 3 != 1], aside, "data that calibration did not see"


def _sized_as(batches: list[Any], source: "Source") -> Any:
    """The example for export. The file fixes the size of images, and a preprocessor's may not be the config's."""
    from analyzer.capture.inputs import tensors_in

    def sizes(batch: Any) -> str:
        return ", ".join("x".join(map(str, tensor.shape[1:])) for tensor in tensors_in(batch) if tensor.dim() > 3)

    found = list(dict.fromkeys(map(sizes, batches)))
    if len(found) > 1:
        raise QuantplanError(
            f"An ONNX file takes images of one size, but the data has {listed(found, 3)}. Crop them all to one shape."
        )
    return batches[0] if found and found[0] != sizes(source.example) else source.example


def _show_check(check: "Check") -> None:
    integer, others = check.on_integer_kernels, check.on_float_kernels
    kernels = f"{len(integer)} of {len(integer) + len(others)} planned layers"
    _show(
        check.fidelity,
        {
            "size": _against_float(check.size, check.float_size),
            "time": f"{check.time:.2f} of the float ONNX model's",
            "integer kernels": f"{kernels}; in float: {', '.join(others)}" if others else kernels,
        },
    )


def _show(evaluation: "Evaluation", others: dict[str, str]) -> None:
    say("\n".join(f"{name:17}{text}" for name, text in (evaluation.rows() | others).items()))
    for warning in evaluation.warnings:
        warn(warning)


def _against_float(size: int, before: int) -> str:
    return f"{in_bytes(size)} (float: {in_bytes(before)})"
