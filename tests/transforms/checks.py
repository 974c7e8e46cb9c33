"""What every transform owes."""

import copy
import pickle

import torch

import quant
from analyzer.capture.inputs import map_tensors, read_example, tensors_in
from quant.transforms.core import Subject
from quant.transforms.pipeline import replay_on


def replay(model, records, example):
    return replay_on(Subject(model, read_example(example), None, ()), records)


def run(model, example):
    with torch.no_grad():
        result = read_example(example)(model)
    return [result.logits] if hasattr(result, "logits") else tensors_in(result)


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        assert (a - b).abs().max() <= tolerance * b.abs().max()


def other_than(example):
    """Other numbers, and twice the batch."""

    def change(tensor):
        doubled = torch.cat([tensor, tensor.flip(-1)])
        return torch.randn_like(doubled) if tensor.is_floating_point() else doubled

    return map_tensors(example, change)


def transformed(model, example, transforms, other=None, **options):
    """Transforms in place, and checks the outputs, a copy, backward and undo. Returns the result of a second go."""
    other = other_than(example) if other is None else other
    expected, state = run(model, other), copy.deepcopy(model.state_dict())
    result = quant.transform(model, example, transforms, inplace=True, **options)
    assert_close(run(model, other), expected)
    twin = copy.deepcopy(model)
    tensors_in(read_example(other)(twin))[0].square().sum().backward()
    assert any(parameter.grad is not None for parameter in twin.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())

    assert result.undo() is model
    assert all(map(torch.equal, run(model, other), expected))
    assert list(model.state_dict()) == list(state)
    assert all(torch.equal(tensor, state[key]) for key, tensor in model.state_dict().items())
    assert_close(run(twin, other), expected)
    return quant.transform(model, example, transforms, **options)


def pickled(model):
    return pickle.loads(pickle.dumps(model))
