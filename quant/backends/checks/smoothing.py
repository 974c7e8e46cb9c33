"""Smoothing mappings against data flow."""

from collections import defaultdict
from collections.abc import Iterator

from ...plans.name_patterns import named
from ..replay import CheckedModel, Finding, Replay, SmoothingMapping


def judge_mappings(found: Replay, subject: CheckedModel) -> Iterator[Finding]:
    """One finding for each mapping as it is written, however many blocks it goes wrong in."""
    if not found.mappings:
        return
    pieces = defaultdict(list)
    for name, part in found.parts.items():
        pieces[part.layer].append(name)
    consumers = {p: [part for name in pair.consumers for part in pieces[name]] for p, pair in subject.smoothing.items()}
    feeder = {name: producer for producer, names in consumers.items() for name in names}
    faults = defaultdict(list)
    for mapping in found.mappings:
        if fault := _fault(mapping, consumers, feeder):
            faults[tuple(mapping.at)].append((mapping, *fault))
    for at, ((mapping, message, fix), *others) in faults.items():
        if mapping.implied:
            message = f"With no `mappings`, llm-compressor uses a table of its own, which is wrong here: {message}"
        message += f" The same goes for {named(other.producer for other, _, _ in others)}." * bool(others)
        layers = [name for each in (mapping, *(other for other, _, _ in others)) for name in each.consumers]
        yield Finding("smoothing", found.document.place(at), message, fix, tuple(layers))


def _fault(
    mapping: SmoothingMapping, consumers: dict[str, list[str]], feeder: dict[str, str]
) -> tuple[str, str] | None:
    producer, given = mapping.producer, mapping.consumers
    if wrong := [name for name in given if feeder.get(name, producer) != producer]:
        right = named(feeder[name] for name in wrong)
        return f"The input of {named(wrong)} comes from {right}, not from {producer}.", f"Map them from {right}."
    if producer not in consumers:
        message = f"Data flow does not let {producer} trade a scale with {named(given)} alone."
        return f"{message} Rescaling would change the model's output.", "Remove the mapping."
    if wrong := [name for name in given if name not in feeder]:
        return f"{producer} does not feed {named(wrong)}.", f"Its consumers are {named(consumers[producer])}."
    if missing := sorted(set(consumers[producer]) - set(given)):
        message = f"{producer} also feeds {named(missing)}, which would get a rescaled input."
        return message, "Add them to the mapping's consumers, even if they stay in float."
    return None
