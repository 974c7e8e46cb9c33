"""Fetches tensors from inside a file while it runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn

from analyzer.capture.inputs import Arguments

from ...outputs.scratch import scratch_folder
from ...plans.plan import Bounds
from .feeding import calls_for, outputs_for
from .session import Session, on_the_cpu, outline_of


class Tapped(Session):
    """`choose` names tensors of its graph. `watch` is shown each of them, and each output."""

    def __init__(self, path: Path, choose: Callable[[Any], set[str]], watch: Callable[[str, Tensor], None]) -> None:
        self._choose, self._watch = choose, watch
        super().__init__(path)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results = super().run(inputs)
        for name, tensor in results.items():
            self._watch(name, tensor)
        return {name: results[name] for name in self._own_outputs}

    def _open(self, options: Any) -> Any:
        model = outline_of(self.path)
        self._own_outputs = [each.name for each in model.graph.output]
        for name in self._choose(model.graph) - set(self._own_outputs):
            model.graph.output.add().name = name
        folder = str(self.path.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return on_the_cpu(model.SerializeToString(), options)


def extremes(model: nn.Module, batches: Sequence[Arguments], exported: ir.Model, names: set[str]) -> dict[str, Bounds]:
    found = dict.fromkeys(names, (inf, -inf))

    def watch(name: str, tensor: Tensor) -> None:
        if name in names and tensor.numel():
            found[name] = min(found[name][0], float(tensor.min())), max(found[name][1], float(tensor.max()))

    with scratch_folder() as folder:
        ir.save(exported, folder / "model.onnx", format="protobuf")
        session = Tapped(folder / "model.onnx", lambda graph: names, watch)
        for call in calls_for(session, model, batches):
            call(partial(outputs_for, session, model))
    return found
