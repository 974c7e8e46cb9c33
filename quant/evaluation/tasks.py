"""Tells a model's task from its outputs' names and shapes, and from the ops that make them."""

from analyzer import Facts, Node, QuantplanError, Value, search
from analyzer.capture.inputs import tensors_in
from analyzer.ir import ops
from analyzer.ir.search import upstream

from .boxes import find_layout
from .classes import Classes, NumbersOrClasses, class_axis, has_classes, look_like_classes
from .detections import Detections
from .embeddings import Embeddings
from .judge import Judge
from .numbers import Labels, Numbers
from .outputs import leaf, outputs_of
from .ranking import Scores

METRICS = ("auto", "kl", "error", "cosine", "boxes")

_KEEP_LOGITS = ops.MOVES | ops.RESIZES | ops.names("log_softmax _log_softmax mean dropout add div mul")
_NORMS = ops.names("layer_norm native_layer_norm rms_norm linalg_vector_norm norm rsqrt")
_POOLS = ops.names("mean adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d")
_EMBEDDING_NAMES = ("last_hidden_state", "pooler_output", "embeds", "embedding", "embeddings")
_INNER_NAMES = ("hidden_state", "attentions")
_MIN_EMBEDDING_WIDTH = 16

Chosen = tuple[Judge, str]  # with the reason for it


def check_metric(wanted: object) -> None:
    if not callable(wanted) and wanted not in METRICS:
        raise QuantplanError(f"There is no metric {wanted!r}. Give {', '.join(METRICS)} or a function.")


class Task:
    """One result of the float model, with what the graph knows of each of its tensors."""

    def __init__(self, result: object, facts: Facts | None, has_logits: bool | None) -> None:
        self.outputs, self.facts, self._has_logits = outputs_of(result), facts, has_logits
        self.floats = {name: tensor for name, tensor in self.outputs.items() if tensor.is_floating_point()}
        self.values: dict[str, Value] = {}
        tensors = tensors_in(result)
        if facts and len(tensors) == len(facts.graph.outputs):
            by_tensor = dict(zip(map(id, tensors), facts.graph.outputs, strict=True))
            self.values = {name: by_tensor[id(each)] for name, each in self.floats.items() if id(each) in by_tensor}

    def judges(self, wanted: str) -> tuple[list[Judge], str]:
        """The judges of the outputs, and why they were chosen."""
        check_metric(wanted)
        if not self.outputs:
            raise QuantplanError("The model returns no tensor to compare. Return its logits, or give your own metric.")
        if wanted != "auto":
            return [self._asked_for(wanted)], "it was asked for"
        if not self.floats:
            return [Labels(list(self.outputs))], "the outputs are whole numbers"
        logits = None if self._has_logits is False else self._named_logits()
        reading = self._detections() or logits or self._embeddings() or self._text_scores() or self._bare_scores()
        if reading is None:
            return [Numbers(list(self.floats))], "the outputs are not logits, embeddings or boxes"
        judge, why = reading
        others = self._other_heads(judge)
        return ([judge, Numbers(others)] if others else [judge]), why

    def _asked_for(self, metric: str) -> Judge:
        rows = [name for name, tensor in self.floats.items() if has_classes(tensor)]
        if metric == "error" and self.floats:
            return Numbers(list(self.floats))
        if metric == "kl" and rows:
            reading = self._named_logits()
            return reading[0] if reading else Classes(rows[:1], are_probabilities=self._is_softmax(rows[0]))
        if metric == "cosine" and rows:
            reading = self._embeddings()
            return reading[0] if reading else Embeddings(rows[:1])
        if metric == "boxes" and (layout := find_layout(self.outputs, is_detector=True)):
            return Detections(layout)
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in list(self.outputs.items())[:4])
        raise QuantplanError(f"The metric {metric} does not fit the model's outputs ({shapes}). Use auto.")

    def _detections(self) -> Chosen | None:
        suppresses = bool(self.facts and self.facts.graph.find("torchvision::nms"))
        layout = find_layout(self.outputs, suppresses)
        return (Detections(layout), "the outputs are boxes with scores") if layout else None

    def _named_logits(self) -> Chosen | None:
        names = [name for name, tensor in self.floats.items() if name.endswith("logits") and has_classes(tensor)]
        names = [name for name in names if "." not in name] or names
        return (Classes(names), f"the model names its output {names[0]}") if names else None

    def _embeddings(self) -> Chosen | None:
        vectors = {name: tensor for name, tensor in self.floats.items() if has_classes(tensor)}
        if names := [name for name in vectors if leaf(name).endswith(_EMBEDDING_NAMES)]:
            return Embeddings(names), f"the model names its output {names[0]}"
        names = [name for name in vectors if self._is_embedding(name)]
        is_all = names and len(names) == len(self.floats)
        return (Embeddings(names), "the output is a normalised or pooled vector, an embedding") if is_all else None

    def _text_scores(self) -> Chosen | None:
        name, tensor = next(iter(self.floats.items()))
        reads_tokens = self.facts and any(layer.kind == "embedding" for layer in self.facts.layers.values())
        is_one_each = tensor.dim() in (1, 2) and tensor.shape[1:] in ((), (1,))
        return (Scores([name]), "the output is one score for each sample") if reads_tokens and is_one_each else None

    def _is_embedding(self, name: str) -> bool:
        tensor, value = self.floats[name], self.values.get(name)
        if not (self.facts and value and tensor.dim() <= 3 and tensor.shape[-1] >= _MIN_EMBEDDING_WIDTH):
            return False
        tail = search(value, "backward", stop=self._ends_tail)
        is_scores = self._scoring_layer(name) or self._is_softmax(name)
        return not is_scores and any(node.op in _NORMS | _POOLS for node in tail)

    def _ends_tail(self, node: Node) -> bool:
        return node.op in _NORMS | _POOLS or bool(self.facts and self.facts.flow.is_layer(node))

    def _bare_scores(self) -> Chosen | None:
        """What comes straight from a layer may be class scores or a regression. It takes evidence to be the first."""
        names = list(self.floats)
        if not all(has_classes(tensor) for tensor in self.floats.values()):
            return None
        if len(names) == 1 and self._is_softmax(names[0]):
            return Classes(names, are_probabilities=True), "the output comes from a softmax"
        last = self._behind(names[0], ops.MOVES)
        if len(names) == 1 and last and last.op.endswith("log_softmax"):
            return Classes(names), "the output comes from a softmax"
        rank, kind = self.floats[names[0]].dim(), self._scoring_layer(names[0])
        is_row = len(names) == 1 and kind and (rank == 2 or (rank == 3 and kind == "linear"))
        if not (is_row or all(map(self._is_mask, names))):
            return None
        if is_row and self._scores_tokens(names[0]):
            return Classes(names), "the output has a score for each token"
        if self._is_like_an_input(names[0]):  # as a denoiser's is
            return None
        if all(map(look_like_classes, self.floats.values())) if self._has_logits is None else self._has_logits:
            return Classes(names), "the output looks like class scores"
        return NumbersOrClasses(names), "the output may be a regression or class scores"

    def _scores_tokens(self, name: str) -> bool:
        """Whether it is as wide as a table in which the model looks up tokens."""
        assert self.facts
        tables = (layer.weights.values() for layer in self.facts.layers.values() if layer.kind == "embedding")
        heights = {weight.shape[0] for weights in tables for weight in weights if weight.shape}
        return self.floats[name].shape[-1] in heights and all(each.is_integer for each in self.facts.graph.inputs)

    def _is_like_an_input(self, name: str) -> bool:
        assert self.facts
        return any(each.shape == self.values[name].shape and not each.is_integer for each in self.facts.graph.inputs)

    def _is_mask(self, name: str) -> bool:
        if not (self.facts and self.floats[name].dim() > 3 and self._scoring_layer(name)):
            return False
        traced = self.values[name].shape or ()
        return any(each.shape and each.shape[2:] == traced[2:] for each in self.facts.graph.inputs)

    def _is_softmax(self, name: str) -> bool:
        node, tensor = self._behind(name, ops.COPIES | ops.RESHAPES | ops.PERMUTES), self.floats[name].detach()
        return bool(node and node.op == "softmax" and (tensor.float().sum(class_axis(tensor)) - 1).abs().max() < 0.01)

    def _scoring_layer(self, name: str) -> str | None:
        """The kind of the layer that the output comes straight from."""
        node = self._behind(name, _KEEP_LOGITS)
        calls = self.facts.flow.calls.get(node, []) if self.facts and node else []
        return calls[0].kind if calls else None

    def _behind(self, name: str, passed: frozenset[str]) -> Node | None:
        """The last op before an output that is none of those."""
        if not (self.facts and name in self.values):
            return None
        flow = self.facts.flow

        def through(node: Node) -> Value | None:
            operands = flow.activations(node)
            is_passed = node.op in passed and not flow.is_layer(node) and (len(operands) == 1 or node.op == "add")
            return operands[0] if is_passed and operands else None

        return list(upstream(self.values[name], through))[-1].producer

    def _other_heads(self, judge: Judge) -> list[str]:
        """The outputs that the judge is blind to. Those on the way to its own are judged through them."""
        own = [value for name, value in self.values.items() if judge.reads(name)]
        before = set(search(own, "backward"))

        def is_inner(name: str) -> bool:
            is_upstream = name in self.values and self._behind(name, ops.MOVES) in before
            return is_upstream or any(word in name for word in _INNER_NAMES)

        return [name for name, each in self.floats.items() if each.dim() and not (judge.reads(name) or is_inner(name))]
