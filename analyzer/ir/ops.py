"""The op table: what each op does to the structure of its data. Range rules are in passes/ranges."""

from typing import NamedTuple

from .graph import Node, Value


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Ops that capture adds.
ESCAPE = "quantplan::escape"  # Python had a hand in a tensor; `how` is branch, number, memory, unseen or state
FROM_PYTHON = "quantplan::from_python"  # a tensor that Python made after a "memory" escape
OVERWRITTEN = "quantplan::overwritten"  # `self`, after `written` went into memory that it may share
EITHER = "quantplan::either"  # one of `options`, after a scripted branch or loop
UNKNOWN = "quantplan::unknown"  # anything at all that is made from `inputs`
OPAQUE = "quantplan::opaque"  # a module or function that the user keeps whole
# Capture acts on these two, and leaves no node for them.
IN_FORK = "quantplan::in_fork"  # a branch or loop can touch this tensor
SAME_MEMORY = "quantplan::same_memory"  # from here on, a write to either tensor reaches both

CELLS = names("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")

# The front ends spell these differently.
SPELLINGS = {
    **{f"quantplan::{name}": name for name in CELLS},
    **dict.fromkeys(names("_convolution _convolution_mode conv1d conv2d conv3d"), "convolution"),
    **dict.fromkeys(names("conv_transpose1d conv_transpose2d conv_transpose3d"), "convolution"),
    **dict.fromkeys(names("_to_copy type_as"), "to"),
    **dict.fromkeys(names("_unsafe_view view view_as reshape_as _reshape_alias"), "reshape"),
    **dict.fromkeys(names("concat concatenate"), "cat"),
    **dict.fromkeys(names("_softmax _safe_softmax special_softmax"), "softmax"),
    **dict.fromkeys(names("divide true_divide"), "div"),
    **dict.fromkeys(names("swapaxes swapdims"), "transpose"),
    "absolute": "abs",
    "clip": "clamp",
    "expand_as": "expand",
    "linalg_matmul": "matmul",
    "moveaxis": "movedim",
    "multiply": "mul",
    "negative": "neg",
    "repeat_interleave.Tensor": "repeat_indices",  # given only the counts, it makes indices
    "special_expit": "sigmoid",
    "subtract": "sub",
    "view.dtype": "reinterpret",
}

# Operands of which only the shape, dtype or device is read, or whose content is replaced.
SHAPE_ONLY = {
    **dict.fromkeys(names("type_as expand_as view_as reshape_as to"), "other"),
    **dict.fromkeys(names("zeros_like ones_like full_like empty_like rand_like randn_like"), "self"),
    **dict.fromkeys(names("new_zeros new_ones new_full new_empty new_empty_strided"), "self"),
    **dict.fromkeys(names("size sym_size _shape_as_tensor numel dim len copy fill zero"), "self"),
    **dict.fromkeys(names("prim::dtype prim::device prim::layout is_floating_point"), "self"),
}

DROPOUTS = names("dropout feature_dropout alpha_dropout feature_alpha_dropout")
# These may return their first operand or a view of it, though their schemas do not say so.
UNDECLARED_VIEWS = DROPOUTS | names(
    "type_as _unsafe_view einsum atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid "
    "sum_to_size unsafe_split unsafe_chunk unsafe_split_with_sizes cartesian_prod data prim::data"
)

# Each output element of these is an element of the first operand.
COPIES = names("to clone contiguous detach alias lift_fresh resolve_conj resolve_neg data prim::data")
RESHAPES = names("reshape flatten unflatten squeeze unsqueeze ravel atleast_1d atleast_2d atleast_3d")
PERMUTES = names("t transpose permute movedim numpy_T mT")
SPLITS = names("split split_with_sizes chunk unbind tensor_split unsafe_split unsafe_chunk")
INDEXING = names("index index_select gather take take_along_dim masked_select")
REARRANGES = names(
    "slice select narrow expand broadcast_to repeat repeat_interleave tile flip roll rot90 unfold "
    "diagonal pixel_shuffle pixel_unshuffle channel_shuffle"
)
MOVES = COPIES | RESHAPES | PERMUTES | SPLITS | INDEXING | REARRANGES

# TorchScript's conversions between a tensor of one element and a number.
NUMBERS = names("Int Float ScalarImplicit IntImplicit FloatImplicit prim::NumToTensor")

RESIZES = names(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d "
    "upsample_trilinear3d _upsample_bilinear2d_aa upsample_bicubic2d _upsample_bicubic2d_aa "
    "quantplan::upsample_nearest2d_nhwc"
)
REGION_POOLS = names("torchvision::roi_align torchvision::roi_pool torchvision::ps_roi_align torchvision::ps_roi_pool")
# Ops that rank along an axis, with the output that holds the indices.
CHOICES = {"topk": 1, "sort": 1, "max": 1, "argmax": 0, "argsort": 0}
ATTENTION = "scaled_dot_product_attention"


class Weighted(NamedTuple):
    """An op with a fixed place for its weight."""

    kind: str
    data: str
    weights: tuple[str, ...] = ("weight",)
    output_axis: int = 0  # of the weight; its other axes are summed over
    channel_axis: int = -1  # of the data


CONV = Weighted("conv", "input", channel_axis=1)
CONV_TRANSPOSE = Weighted("conv_transpose", "input", output_axis=1, channel_axis=1)
EMBEDDING = Weighted("embedding", "indices")
RNN = Weighted("rnn", "input", ("params",))

WEIGHTED = {
    "convolution": CONV,
    "torchvision::deform_conv2d": CONV,
    "quantplan::conv2d_nhwc": Weighted("conv", "input"),  # OHWI
    "quantplan::depthwise_conv2d_nhwc": Weighted("conv", "input", output_axis=3),  # 1HWO
    "embedding": EMBEDDING,
    "embedding_bag": EMBEDDING,
    **dict.fromkeys(names("lstm gru rnn_tanh rnn_relu"), RNN),
    **dict.fromkeys(CELLS, Weighted("rnn", "input", ("w_ih", "w_hh"))),
}

# Matrix products. Either operand may be a weight.
GROUPED_PRODUCTS = {"_grouped_mm": ("self", "mat2"), "transformers::grouped_mm_fallback": ("input", "weight")}
PRODUCTS = {
    "linear": ("input", "weight"),
    "matmul": ("self", "other"),
    "inner": ("self", "other"),
    "tensordot": ("self", "other"),
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "addmm": ("mat1", "mat2"),
    "addmv": ("mat", "vec"),
    "baddbmm": ("batch1", "batch2"),
    **GROUPED_PRODUCTS,
}


class Factor(NamedTuple):
    """One operand of a matrix product. Axes count from the end, so the rank need not be known."""

    value: Value
    summed: tuple[int, ...]
    batched: bool  # it holds several matrices, and the other operand has rows for each


def factors(node: Node) -> list[Factor]:
    """The operands of a matrix product, or nothing if the node is not one."""
    if node.op == "einsum":
        return _einsum_factors(node)
    if node.op not in PRODUCTS:
        return []
    pair = [node.args[name] for name in PRODUCTS[node.op]]
    if not all(isinstance(value, Value) for value in pair):
        return []
    ranks = [len(value.shape) if value.shape else 2 for value in pair]
    if node.op == "tensordot":
        axes = zip(pair, (node.args["dims_self"], node.args["dims_other"]), ranks, strict=True)
        return [Factor(value, tuple(a % rank - rank for a in dims), False) for value, dims, rank in axes]
    right_axis = -1 if node.op in ("linear", "inner") or ranks[1] == 1 else -2
    return [Factor(pair[0], (-1,), ranks[0] > 2), Factor(pair[1], (right_axis,), ranks[1] > 2)]


def _einsum_factors(node: Node) -> list[Factor]:
    tensors = node.args["tensors"]
    if not isinstance(tensors, list) or len(tensors) < 2 or not all(isinstance(t, Value) for t in tensors):
        return []
    left, arrow, result = node.args["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        result = "".join(letter for letter in left if left.count(letter) == 1)
    found = []
    for value, term in zip(tensors, terms, strict=True):
        if value.shape is not None:
            term = term.replace("...", "." * (len(value.shape) - len(term) + 3))
        shared = [letter for letter in term if letter != "." and left.count(letter) > 1]
        summed = tuple(term.index(letter) - len(term) for letter in shared if letter not in result)
        found.append(Factor(value, summed, len(summed) < len(shared)))
    return found


def weighted(node: Node) -> Weighted | None:
    return CONV_TRANSPOSE if node.args.get("transposed") is True else WEIGHTED.get(node.op)


def first_operand(node: Node) -> Value | None:
    operand = next(iter(node.args.values()), None)
    return operand if isinstance(operand, Value) else None


def bias_of(node: Node) -> Value | None:
    bias = node.args.get("self" if node.op == "addmm" else "bias")
    return bias if isinstance(bias, Value) else None


def moved_from(node: Node) -> Value | None:
    """For `upstream`: steps back over ops that only move elements."""
    return first_operand(node) if node.op in MOVES else None
