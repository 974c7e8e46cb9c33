"""`capture`: picks a front end and runs the model once, in isolation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import QuantplanError, brief, raise_if_out_of_memory
from ..ir.graph import Graph
from .opaque import Opaque

if TYPE_CHECKING:
    from torch import nn

FRONTENDS = ("auto", "jit", "eager")


def capture(
    model: "nn.Module",
    example: Any,
    frontend: str = "auto",
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
    for_blocks: bool = False,
) -> Graph:
    """The graph of one eval-mode run. Nothing about the model, the example or the random state changes.

    `example` is a tensor, a tuple of positional arguments, a mapping of keyword arguments, or a
    DataLoader. `to_inputs` turns it, or the DataLoader's first batch, into one of the first three.
    `for_blocks` also records what each module leaves in its arguments, which is slow where they hold a cache.
    """
    import torch

    from . import eager, jit, torchscript
    from .inputs import read_example
    from .isolation import lacks_weights, unwrap
    from .later_call import with_later_call
    from .run import ModelError, Run, isolated_run

    if frontend not in FRONTENDS:
        raise QuantplanError(f"Unknown front end {frontend!r}. Use one of: {', '.join(FRONTENDS)}.")
    if not isinstance(model, torch.nn.Module):
        raise QuantplanError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    model = unwrap(model)
    call = read_example(example, to_inputs)
    weightless = lacks_weights(model)
    if frontend == "jit" and weightless:
        raise QuantplanError("torch.jit cannot trace a model without weights. Use the front end auto or eager.")

    def attempt(front_end: Callable[[Run], Graph]) -> Graph:
        with isolated_run(model, call, opaque) as run:
            return with_later_call(front_end(run), run)

    def recorded() -> Graph:
        try:
            return attempt(partial(eager.record, for_blocks=for_blocks))
        except ModelError as error:
            raise QuantplanError(
                f"The model failed on the example ({call.describe()}) with {error}. "
                "Check the input's shape and dtype, leave out any labels, or give another example (--input)."
            ) from error.__cause__

    # Only the jit front end sees the branches that scripted code does not take.
    scripted = torchscript.is_scripted(model)
    if frontend == "eager" or (frontend == "auto" and (weightless or not (scripted or torchscript.is_public()))):
        return recorded()
    try:
        graph = attempt(jit.trace)
    except QuantplanError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        graph = recorded()  # if the example is at fault, this says so
        cause = error if isinstance(error, ModelError) else brief(error)
        if frontend == "jit":
            raise QuantplanError(f"torch.jit cannot trace this model ({cause}). Use --frontend eager.") from error
        return replace(
            graph, notes=(f"torch.jit could not trace the model ({cause}), so a run was recorded.", *graph.notes)
        )
    if jit.lacks_shapes(graph):
        jit.borrow_shapes(graph, recorded())
    return graph
