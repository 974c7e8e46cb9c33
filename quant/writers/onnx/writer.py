"""The writer of ONNX files. torch's exporter needs the whole model in memory."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, sample_count
from analyzer.errors import listed

from ...outputs.scratch import scratch_folder
from ...plans.plan import Plan
from ...rounding.rounded import QuantizedModel
from ...rounding.side_by_side import SideBySide
from ..side_files import SideFiles
from ..writer import FileCheck, FloatModel, Judged, Usage, Writer
from .export import check_exportable, require_libraries
from .settings import Settings

if TYPE_CHECKING:
    from .feeding import Opened
    from .speed import Stopwatch

_GRAPH_BYTES_PER_LAYER = 6000  # generous: the nodes, names and small constants around one layer


class OnnxWriter(Writer):
    streams = False
    can_time = True
    knows_size = False

    def __init__(
        self,
        path: Path,
        original: FloatModel,
        dynamic_axes: Mapping[str, Iterable[int]] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        super().__init__(path, original)
        self._as_folder = path.suffix.lower() != ".onnx"
        self._dynamic_axes, self._outputs = dynamic_axes or {}, outputs
        self._stopwatch: Stopwatch | None = None
        if self._as_folder:
            self.side_files = SideFiles(original.source.repositories, original.module)

    @classmethod
    def check_setup(cls, **options: object) -> None:
        require_libraries()

    def check(self, plan: Plan) -> None:
        check_exportable(plan)
        Settings(self._dynamic_axes).for_target(plan.target)

    def check_unfed(self, inputs: Sequence[str]) -> None:
        raise QuantplanError(
            f"The data has no {listed(inputs)}, so an ONNX file would lack that input. Give data that has it, or "
            "for a file of text alone, name its inputs, as in --input input_ids=1x16:int64."
        )

    def takes_all(self, batches: Sequence[Arguments]) -> bool:
        return len(set(map(self._image_sizes, batches))) <= 1

    def fit_inputs(self, example: Arguments, batches: Sequence[Arguments]) -> None:
        """The file fixes its inputs and the size of images, and the data's may not be those of the config."""
        if len({frozenset(self._input_names(batch)) for batch in batches}) > 1:
            raise QuantplanError(
                "An ONNX file needs all its inputs in every sample, such as an image. Give only those."
            )
        own, found = self._image_sizes(example), list(dict.fromkeys(map(self._image_sizes, batches)))
        if len(found) > 1:
            raise QuantplanError(
                f"An ONNX file takes images of one size, but the data has {listed(found, 3)}. "
                "Resize them, or free their size with --dynamic-axes."
            )
        self._example = example
        if batches and (found[0] != own or self._input_names(example) - self._input_names(batches[0])):
            rows = sample_count(example)  # a detector's file takes only as many images as its example has
            self._example = batches[0].map(itemgetter(slice(rows))) if sample_count(batches[0]) > rows else batches[0]

    def _input_names(self, batch: Arguments) -> set[str]:
        return {name for name, _ in batch.named_tensors(self.original.module)}

    def _image_sizes(self, batch: Arguments) -> str:
        """With a question mark for each free axis."""
        from .signature import signature_of

        signature, shapes = signature_of(self.original.module, batch, self._dynamic_axes), []
        for name in filter(signature.is_image, signature.inputs):
            free, shape = signature.free_axes(name), signature.inputs[name].shape
            sizes = ["?" if axis in free else str(size) for axis, size in enumerate(shape)]
            shapes.append("x".join(sizes if name in signature.lone_images else sizes[1:]))
        return ", ".join(dict.fromkeys(shapes))

    def size(self, plan: Plan) -> int:
        """An estimate, since torch's exporter decides on the graph. Floats are float32 in the file."""
        module = self.original.module
        widening = 4 // min(
            (each.element_size() for each in module.parameters() if each.is_floating_point()), default=4
        )
        in_float = plan.model.other_bytes + sum(each.size.bytes for each in plan.layers.values() if not each.quantized)
        buffers = sum(4 * each.numel() for each in module.buffers())
        channels = sum(each.size.channels for each in plan.layers.values() if each.quantized and each.input)
        extras = (max(widening, 1) - 1) * in_float + buffers + 6 * channels + _GRAPH_BYTES_PER_LAYER * len(plan.layers)
        # Both decoder files hold the decoder's weights, and the encoder's file may hold its embedding too.
        is_split = self._as_folder and getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        return (plan.totals.bytes_after + extras) * (3 if is_split else 1)

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        from .files import write_model

        model.quantization.check_calibrated()
        marked, settings = model.quantization.model, Settings(self._dynamic_axes, self._outputs, self._as_folder)
        with model.store.loaded(name for name, _ in marked.named_parameters()):
            notes = write_model(marked, self._example, path, settings, model.weights)
        notes = [note.replace("{path}", str(self.path)) for note in notes]
        return notes + self.side_files.copy(path) if self.side_files else notes

    def written_files(self, path: Path) -> list[Path]:
        return [path, *sorted(path.glob("*model.onnx"))] if self._as_folder else [path]

    @classmethod
    def written_size(cls, path: Path) -> int:
        from .session import size_of

        return size_of(path)

    def measure(self, path: Path, trial: SideBySide) -> FileCheck:
        from .check import check_export

        return check_export(path, self.original.module, trial.batches, trial.metric, self._stopwatch_like)

    @classmethod
    def judge(cls, path: Path, judged: Judged, **options: Any) -> FileCheck:
        writer = cls(path.with_suffix(".onnx"), judged.original)  # as a folder's writer, it would look for side files
        writer.fit_inputs(judged.copy.example, judged.trial.batches[:1])
        return writer.measure(path, judged.trial)

    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        lines = ["import onnxruntime", ""]
        for name in files[1:] or files:
            session = f"{Path(name).stem.removesuffix('model')}session" if self._as_folder else "session"
            lines.append(f"{session} = onnxruntime.InferenceSession({name!r})")
        lines.append(f"print([(each.name, each.shape) for each in {session}.get_inputs()])  # for `run(None, inputs)`")
        return [Usage("ONNX Runtime", "python", "\n".join(lines))]

    def trial_size(self, model: QuantizedModel) -> int:
        with scratch_folder() as folder:
            self.write(model, folder / "trial")
            return self.written_size(folder / "trial")

    def time(self, model: QuantizedModel, batches: Sequence[Arguments]) -> float:
        from .feeding import opened

        with scratch_folder() as folder:
            self.write(model, folder / "trial")
            runner = opened(folder / "trial")
            return self._stopwatch_like(runner).time(runner, batches)[0]

    def _stopwatch_like(self, runner: "Opened") -> "Stopwatch":
        from .speed import Stopwatch

        self._stopwatch = self._stopwatch or Stopwatch(self.original.module, self._example, runner)
        return self._stopwatch
