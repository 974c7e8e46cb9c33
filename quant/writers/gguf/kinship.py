"""Refuses a base that the user made from another model or fine-tune than the one that is being quantized."""

from collections import Counter, defaultdict
from itertools import pairwise
from math import prod

from analyzer import Facts
from analyzer.errors import listed

from ...sources.models.hub import unloaded_tensors
from ..writer import FloatModel
from .base_file import BaseFile, BaseTensor, UnfitBase
from .matching import Matrices
from .vectors import Vectors, block_of, tensors_read


def is_mostly_found(base: BaseFile, matrices: Matrices) -> bool:
    sizes = {each.name: prod(each.shape) for each in base.tensors if each.is_weight and not base.is_draft(each)}
    return 2 * sum(size for name, size in sizes.items() if matrices.pieces[name]) >= sum(sizes.values())


def check_matrices(base: BaseFile, matrices: Matrices, model: FloatModel) -> None:
    if not is_mostly_found(base, matrices):
        raise _another("most of its weights are not this model's")
    if matrices.changed:
        raise _another(f"the weights differ in {listed(matrices.changed, 3)}")
    weights = [each for each in base.tensors if each.is_weight and not base.is_draft(each)]
    known_blocks = {each.block for each in weights if matrices.pieces[each.name]}
    unfound = [each for each in weights if not matrices.pieces[each.name]]
    extra = [each for each in unfound if each.block and each.block not in known_blocks]
    unexplained = _not_in_checkpoint(unfound, model)
    if extra or sum(prod(each.shape) for each in unexplained) > matrices.spare:
        raise _another(f"it has layers that the model lacks, {_named(extra or unexplained)}")


def check_structure(base: BaseFile, matrices: Matrices, vectors: Vectors, model: FloatModel, facts: Facts) -> None:
    if lacking := _lacking(base, matrices, model, facts):
        raise _another(f"it lacks the model's layers {listed(lacking, 3)}")
    if moved := _out_of_order(base, matrices, model, facts):
        raise _another(f"its blocks are in another order than the model's, from {moved} on")
    differing = [*vectors.changed, *(each.name for each in _not_in_checkpoint(vectors.only_in_base, model))]
    if differing := differing or vectors.only_in_model:
        raise _another(f"the norms or biases differ in {listed(differing, 3)}")


def _not_in_checkpoint(tensors: list[BaseTensor], model: FloatModel) -> list[BaseTensor]:
    """The converter also reads what transformers does not load."""
    sizes = {each.numel() for each in unloaded_tensors(model.source).outline.values()} if tensors else set()
    return [each for each in tensors if prod(each.shape) not in sizes]


def _lacking(base: BaseFile, matrices: Matrices, model: FloatModel, facts: Facts) -> list[str]:
    """Whole blocks, and a language model's head. The converter may well leave out a tower, a pooler or the like."""
    placed = {piece.parameter for pieces in matrices.pieces.values() for piece in pieces}
    known_blocks = set(map(block_of, placed))
    has_head = any(tensor.name == "output.weight" for tensor in base.tensors)
    needs_head = getattr(model.module, "can_generate", bool)() and not has_head
    lacking = []
    for name, layer in facts.layers.items():
        if name not in facts.towers and placed.isdisjoint(each.name for each in layer.weights.values()):
            block = block_of(f"{name}.")
            if block not in known_blocks if block else needs_head and "last" in facts.roles[name]:
                lacking.append(name)
    return lacking


def _out_of_order(base: BaseFile, matrices: Matrices, model: FloatModel, facts: Facts) -> str | None:
    """The first block that repeats one of the model's, or that the model runs before the block in front of it."""
    uses = Counter(map(id, model.module.state_dict(keep_vars=True).values()))
    single = {name for name, each in model.module.named_parameters() if uses[id(each)] == 1 and block_of(name)}
    order = list(dict.fromkeys(block_of(name) for name in tensors_read(facts.graph, model) if name in single))
    places = defaultdict(set)
    for tensor in base.tensors:
        for piece in matrices.pieces.get(tensor.name, ()):
            if tensor.block and piece.parameter in single and block_of(piece.parameter) in order:
                if piece.is_copy and not base.is_draft(tensor):
                    return tensor.name
                places[tensor.block].add(order.index(block_of(piece.parameter)))
    for earlier, later in pairwise(sorted(places)):
        if earlier[0] == later[0] and max(places[earlier]) > min(places[later]):
            return f"{earlier[0]}blk.{earlier[1]}"
    return None


def _named(tensors: list[BaseTensor]) -> str:
    return listed((tensor.name for tensor in tensors), 3)


def _another(cause: str) -> UnfitBase:
    return UnfitBase(f"is another model or fine-tune, or is damaged: {cause}")
