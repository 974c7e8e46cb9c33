"""The way in to ONNX export. It refuses what cannot work before it loads torch."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analyzer import QuantplanError
from analyzer.errors import listed

from ...extras import require
from ...files import PathLike
from ...outputs.destination import FileDestination, FolderDestination
from ...outputs.staging import writing
from ...plans.plan import Plan
from ...targets import onnx_target
from .. import file_format
from .settings import Settings

if TYPE_CHECKING:
    from torch import nn


def export_onnx(
    prepared: "nn.Module",
    example: Any,
    path: PathLike,
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    dynamic_axes: Mapping[str, Iterable[int]] | None = None,
    outputs: Sequence[str] | None = None,
    as_folder: bool = False,
) -> None:
    """The file's inputs are the example's tensors, in order, with any sizes that the model's code leaves free.

    `dynamic_axes` gives inputs other free axes, as in {"pixel_values": [0, 2, 3]}; "*" stands for every input.
    `outputs` names the outputs to keep, or submodules whose results become outputs.
    In a folder, which `as_folder` makes, a generating model has its cache, and its encoder is a file of its own.
    """
    from analyzer.capture.inputs import read_example

    from ...rounding.rounded import QuantizedModel

    require_libraries()
    model = QuantizedModel.of(prepared)
    check_exportable(model.plan)
    kind, as_folder = file_format("onnx", path), as_folder or Path(path).is_dir()
    destination = FolderDestination(path, kind.folder_names) if as_folder else FileDestination(path)
    model.quantization.check_calibrated()

    from ...sources.models.repository import repositories_of
    from ..side_files import SideFiles
    from .files import write_model

    call, settings = read_example(example, to_inputs), Settings(dynamic_axes or {}, outputs, as_folder)
    with destination.opened(), writing(path):
        notes = write_model(model.quantization.model, call, destination.staged, settings, model.weights)
        if as_folder:
            original = model.quantization.model
            side_files = SideFiles(repositories_of(original), original)
            side_files.leave_out(None, path)
            destination.claim_copies(side_files.paths)
            notes += side_files.copy(destination.staged)
        destination.commit()
    for note in notes:
        warnings.warn(note.replace("{path}", str(path)), stacklevel=2)


def require_libraries() -> None:
    for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        require(module, "onnx")


def check_exportable(plan: Plan) -> None:
    """Refuses, by layer, what ONNX cannot express."""
    target = onnx_target(plan.target)
    refused: dict[str | None, list[str]] = defaultdict(list)
    for record in plan.transforms:
        if record.name == "to_nhwc":
            refused["the ops of to_nhwc"] += [name for edit in record.edits or () for name in edit]
    for name, layer in plan.layers.items():
        if layer.quantized:
            refused[target.missing_form(layer.kind, layer.weight, layer.input)].append(name)
    for name, product in plan.matmuls.items():
        for side in (product.left, product.right) if product.quantized else ():
            refused[target.missing_form("product", None, side.input)].append(name)
    if faults := [
        f"{reason} ({listed(dict.fromkeys(names))})" for reason, names in refused.items() if reason and names
    ]:
        raise QuantplanError(
            f"{target.title} has no form for {'; '.join(faults)}. It takes {target.takes}: "
            "change or skip these layers, or choose another format."
        )
