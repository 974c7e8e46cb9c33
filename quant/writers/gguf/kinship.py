"""Refuses a base that the user made from another model or fine-tune than the one that is being quantized."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise
from math import prod

import gguf

from analyzer import Facts
from analyzer.errors import listed

from ...files import read_text
from ...sources.models.hub import unloaded_tensors
from ...sources.models.preprocessors import TOKENIZER, home_of
from ...sources.models.repository import read_json
from ...sources.models.source import Source
from ..writer import FloatModel
from .base_file import BaseFile, BaseTensor, UnfitBase
from .matching import Matrices, Piece
from .vectors import VectorPiece, Vectors, block_of, tensors_read

_MAX_TEMPLATE_BYTES = 2**24


def is_mostly_found(base: BaseFile, matrices: Matrices) -> bool:
    sizes = {each.name: prod(each.shape) for each in base.own_weights()}
    return 2 * sum(size for name, size in sizes.items() if matrices.pieces[name]) >= sum(sizes.values())


def check_matrices(base: BaseFile, matrices: Matrices, model: FloatModel) -> None:
    if not is_mostly_found(base, matrices):
        raise _another("most of its weights are not this model's")
    if matrices.changed:
        raise _another(f"the weights differ in {listed(matrices.changed, 3)}")
    weights = base.own_weights()
    known_blocks = {each.block for each in weights if matrices.pieces[each.name]}
    unfound = [each for each in weights if not matrices.pieces[each.name]]
    extra = [each for each in unfound if each.block and each.block not in known_blocks]
    unexplained = _not_in_checkpoint(unfound, model)
    if extra or sum(prod(each.shape) for each in unexplained) > matrices.spare:
        raise _another(f"it has layers that the model lacks, {_named(extra or unexplained)}")


def check_structure(base: BaseFile, matrices: Matrices, vectors: Vectors, model: FloatModel, facts: Facts) -> None:
    if lacking := _in_lacking_blocks(matrices, facts):
        raise _another(f"it lacks the model's layers {listed(lacking, 3)}")
    if moved := _out_of_order(base, matrices, model, facts):
        raise _another(f"its blocks are in another order than the model's, from {moved} on")
    if swapped := _swapped(base, matrices, vectors):
        raise _another(f"{swapped[0]} and {swapped[1]} have changed places in one of its blocks")
    differing = [*vectors.changed, *(each.name for each in _not_in_checkpoint(vectors.only_in_base, model))]
    if differing := differing or vectors.only_in_model:
        raise _another(f"the norms or biases differ in {listed(differing, 3)}")


def template_doubts(base: BaseFile, source: Source) -> list[str]:
    """No refusal, since the converter and people both mend templates."""
    found = base.metadata.get(gguf.Keys.Tokenizer.CHAT_TEMPLATE)
    home, own = home_of(source, TOKENIZER), None
    if home and (path := home.find("chat_template.jinja")):
        own = read_text(path, _MAX_TEMPLATE_BYTES)
    elif home and (path := home.find("tokenizer_config.json")):
        own = read_json(path).get("chat_template")
    if not isinstance(own, str) or (found and found.value.split() == own.encode().split()):
        return []
    return ["The file has the base's chat template, which is not the model's. For the model's, leave out --base."]


def _swapped(base: BaseFile, matrices: Matrices, vectors: Vectors) -> tuple[str, str] | None:
    """Two tensors that are each other's counterparts in one block, by what they are in another."""
    origins: dict[str, set[str]] = defaultdict(set)  # both without their block
    for tensor in base.tensors:
        pieces: Sequence[Piece | VectorPiece] = matrices.pieces.get(tensor.name) or vectors.pieces.get(tensor.name, [])
        if tensor.block and len(pieces) == 1 and (tensor.is_weight or tensor.flat().unique().numel() > 1):
            name = pieces[0].parameter
            origins[tensor.name.partition(f"blk.{tensor.block[1]}.")[2]].add(name.removeprefix(block_of(name) or ""))
    return next(
        ((one, other) for one, other in combinations(origins, 2) if len(origins[one] & origins[other]) > 1), None
    )


def _not_in_checkpoint(tensors: list[BaseTensor], model: FloatModel) -> list[BaseTensor]:
    """The converter also reads what transformers does not load."""
    sizes = {each.numel() for each in unloaded_tensors(model.source).outline.values()} if tensors else set()
    return [each for each in tensors if prod(each.shape) not in sizes]


def _in_lacking_blocks(matrices: Matrices, facts: Facts) -> list[str]:
    """The converter puts the blocks of a tower in another file."""
    known = {None} | {block_of(piece.parameter) for pieces in matrices.pieces.values() for piece in pieces}
    layers = (name for name in facts.layers if name not in facts.towers)
    return [
        name for name in layers if known.isdisjoint(block_of(each.name) for each in facts.layers[name].weights.values())
    ]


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
