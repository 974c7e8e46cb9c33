"""Turns the marks in an exported graph into integer arithmetic, in the spelling that the plan's target wants."""

import onnx_ir as ir

from ....rounding.spool import Weights
from ....targets.onnx_target import OnnxTarget
from ....targets.onnxruntime import OnnxRuntime
from ....targets.qnn import Qnn
from ....targets.tensorrt import TensorRt
from ..marks import Mark
from .accelerators import ForQnn, ForTensorRt
from .base import Lowering
from .cpu import ForCpu
from .qnn_grids import Observe

_LOWERINGS: dict[type[OnnxTarget], type[Lowering]] = {OnnxRuntime: ForCpu, TensorRt: ForTensorRt, Qnn: ForQnn}


def lower(model: ir.Model, marks: list[Mark], rounded: Weights, target: OnnxTarget, observe: Observe | None) -> None:
    _LOWERINGS[type(target)](model, marks, rounded, observe).run()
