"""From a model, a little data and one goal to a measured plan."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from analyzer import Opaque, QuantplanError
from analyzer.capture.inputs import map_tensors, tensors_in
from analyzer.capture.isolation import unwrap
from analyzer.errors import brief

from ..evaluation import Distance, Metric, choose_metric
from ..execution.running import examples
from ..files import PathLike
from ..planner import examined, make_plan
from ..planning.decide import decide
from ..planning.plan import Plan
from ..planning.recipe import RecipeLike, load_recipe
from ..runtime.preparation import prepare
from ..runtime.quantization import quantization_of
from ..sources.saved_layout import saved_weights
from .choosing import Chooser
from .explaining import explained
from .goals import read_goal
from .options import menu_for
from .samples import divide
from .scores import Scores, default_folder, digest
from .sensitivity import Measurer
from .trials import Trials
from .units import find_units, opened


def tune(
    model: nn.Module,
    batches: Iterable[Any],
    recipe: RecipeLike = "int8",
    *,
    weight_bits: float | None = None,
    float_macs: float | None = None,
    max_kl: float | None = None,
    metric: str | Distance = "auto",
    cache: PathLike | bool = True,
    device: str | torch.device | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> Plan:
    """The best plan that measurement finds for one goal. The model is left as it was.

    `metric(output, float_output)` gives a damage, lower being better. `cache` is the folder that keeps the scores.
    In a process group the ranks share the work, so all must call this, with the same batches.
    """
    goal = read_goal(weight_bits=weight_bits, float_macs=float_macs, max_kl=max_kl)
    wanted, place = load_recipe(recipe), _usable(device)
    model, calls = unwrap(model), list(examples(batches, to_inputs))
    if not calls:
        raise QuantplanError("There are no batches to tune on. Give at least two samples.")
    with examined(model, calls[0], wanted.transforms, opaque=opaque) as (facts, _):
        structural = decide(facts, wanted, saved=saved_weights(model))
    widest = make_plan(model, calls[0], opened(wanted), opaque=opaque)
    widest.warnings = list(facts.warnings)  # the others are about settings that will change
    if not widest.layers:
        raise QuantplanError("The model has no weighted layer, so there is nothing to tune.")
    menus = [menu_for(unit, goal.frees_widths) for unit in find_units(facts, structural, widest, wanted)]
    unmeasured = ((menu.unit, menu.options(dict.fromkeys(menu.trials, 0.0))) for menu in menus)
    goal.check(sum(min(goal.cost(unit, each.setting) for each in options) for unit, options in unmeasured), widest)

    # In half precision, the model's own rounding would drown a small damage.
    quantization = quantization_of(prepare(model, widest, calls[0], opaque=opaque).to(place, torch.float32))
    samples = divide(calls, quantization, widest.totals.macs)
    trials = Trials(quantization, samples)
    output = trials.reference(samples.fit[0])
    if not any(tensor.numel() for piece in samples.trial for tensor in tensors_in(trials.reference(piece))):
        raise QuantplanError("The model's outputs are empty, so no damage would show. Give data that it responds to.")
    judge = choose_metric(metric, output, facts)
    folder = default_folder() if cache is True else cache or None
    scores = Scores(folder, _subject(model, widest, trials, output, judge) if folder else "")
    measurer = Measurer(widest, trials, judge, scores)

    sensitivity = measurer.sensitivity(menus)
    options = {menu.unit: menu.options(damage) for menu, damage in zip(menus, sensitivity.damage, strict=True)}
    return explained(Chooser(options, goal, measurer), structural, menus, sensitivity)


def _usable(device: str | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.zeros(1, device=device).add(1).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise QuantplanError(f"Cannot use the device {str(device)!r} ({brief(error)}). Choose another.") from error


def _subject(model: nn.Module, plan: Plan, trials: Trials, output: Any, metric: Metric) -> str:
    """All that scores depend on. Code cannot be hashed, so the model and the metric each show what they do."""
    generator = torch.Generator().manual_seed(0)

    def shaken(tensor: torch.Tensor) -> torch.Tensor:
        noise = 2 * torch.rand(tensor.shape, generator=generator)
        return tensor * noise.to(tensor) if tensor.is_floating_point() else tensor

    samples = trials.samples
    calls = [(piece.args, piece.kwargs) for piece in (*samples.fit, *samples.trial, *samples.aside)]
    behaviour = metric.name, metric(map_tensors(output, shaken), output), len(samples.trial)
    settings = repr((plan.target, plan.transforms, plan.matmuls, behaviour))
    return digest([settings, *tensors_in((list(model.state_dict().values()), calls, output))])
