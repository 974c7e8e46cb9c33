"""How a file is exported. It keeps this in its metadata, so that the float model can be exported in the same way."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from analyzer import QuantplanError

from ...targets import onnx_target
from ...targets.onnx_target import Accelerator, OnnxTarget

EVERY_INPUT = "*"

DynamicAxes = Mapping[str, Iterable[int]]  # by input. A mapping from axis to name also names them.


@dataclass(frozen=True)
class Settings:
    dynamic_axes: DynamicAxes = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    as_folder: bool = False
    target_name: str = "any"

    @staticmethod
    def parse(text: str) -> "Settings":
        settings = Settings(**json.loads(text))
        axes = {name: [int(axis) for axis in axes] for name, axes in settings.dynamic_axes.items()}
        return replace(settings, dynamic_axes=axes)

    def __str__(self) -> str:
        return json.dumps(asdict(self), default=list)

    @property
    def target(self) -> OnnxTarget:
        return onnx_target(self.target_name)

    @property
    def is_for_an_accelerator(self) -> bool:
        return isinstance(self.target, Accelerator)

    def for_target(self, name: str) -> "Settings":
        if not (target := onnx_target(name)).fixes_shapes:
            return replace(self, target_name=name)
        if any(self.dynamic_axes.values()):
            raise QuantplanError(f"{target.title} takes only fixed sizes. Drop --dynamic-axes, and use --input.")
        return replace(self, target_name=name, dynamic_axes={EVERY_INPUT: []})
