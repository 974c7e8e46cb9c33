"""Random programs, written out as Python source, that mix what could make a range proof false."""

import copy
import linecache
import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

LENGTH = WIDTH = 4  # of the example. Other inputs have other lengths.

# {a} and {b} stand for earlier tensors, and {k} for a number.
EXPRESSIONS = """
    {a}.relu() ; {a}.relu() ; {a}.abs() ; {a}.sigmoid() ; {a}.tanh() ; F.silu({a}) ; F.relu6({a}) ; {a}.softmax(-1)
    {a} + {b} ; {a} * {b} ; {a} * {a} ; {a} * {k} ; {a} + {k} ; {k} - {a} ; {a}.clamp(max={k}) ; {a}.maximum({b})
    {a} * {a}.sigmoid() ; {a} * {a}[:, :1] ; {a} * {a}[:1] ; {a}.cumsum(1) ; {a}.where({b} > 0, {b})
    ({k} / {a}).clamp(-5, 5) ; (1 / {a}).tanh() ; {a}.clamp(-3, 3).int().to(torch.uint16).float()
    {a}.clamp(-200, 200).to(torch.int8).float() ; 0.3 - ({a}.sigmoid() * 0.3).bfloat16().float()
    F.pad({a}[:, :4], (0, 0, 0, max({a}.size(1) - 4, 0)), value={k})
    {a}.detach() ; {a}.data ; {a}[:] ; {a}.view_as({a}) ; {a}.contiguous() ; {a}.clone() ; {a}.float() ; copy.copy({a})
    {a}.transpose(0, 1).contiguous().transpose(0, 1) ; {a}.as_subclass(torch.Tensor) ; nn.Parameter({a}, False)
    {a} if x.size(1) < 6 else {b} ; {a} if x.sum() > 0 else {b} ; {a} * self.scalar ; {a} + self.buffer
    {a} + self.table.get("mean", torch.zeros(4)) ; {a} * self.helper.gain ; {a} - self.calls // 2
    {a} if self.helper.history else {b} ; {a} + self.buffer if self.started else {a} ; {a} + self.nested[0][0]
"""
STATEMENTS = """
    {a}.relu_() ; {a}.relu_() ; {a}.sub_({k}) ; {a}.mul_({k}) ; {a}[:, :4].relu_() ; {a}[0].neg_()
    {a}.copy_({b}.clone()) ; {a}[...] = {k}
    {a}[:, :4] = {b}[:, :4].abs() ; {a}[:, 4:] = {k} ; {a}.data = {b} ; torch._foreach_add_([{a}], {k})
    if x.size(1) > 4: {a} = {b} ; if x.sum() < 0: {a}.sub_(1) ; for _ in range(x.size(1) - 4): {a} = {a} - 1
    self.scalar = {a}.mean() ; self.scalar.sub_({a}.abs().mean()) ; self.buffer.copy_({a}.mean((0, 1)))
    self.table["mean"] = {a}.mean((0, 1)) ; self.helper.gain = -1.0 ; self.helper.history.append({a})
    self.calls += 1 ; self.started = True ; self.nested[0] = ({a}.mean(), 1)
"""


def choices(table):
    return [choice.strip() for line in table.strip().splitlines() for choice in line.split(" ; ")]


class Program(nn.Module):
    """Each tensor that the program makes is read, at the end, by a layer of its own."""

    def __init__(self, lines, tensors):
        super().__init__()
        self.readers = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in tensors)
        self.register_buffer("buffer", torch.zeros(WIDTH))
        self.scalar, self.table, self.nested = torch.tensor(1.0), {}, [(0.0, 0)]
        self.helper, self.calls, self.started = SimpleNamespace(gain=1.0, history=[]), 0, False
        result = ", ".join(f"self.readers[{index}]({name})" for index, name in enumerate(tensors))
        self.source = "\n    ".join(["def run(self, x):", *lines, f"return {result}\n"])
        file = f"<program {hash(self.source)}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        names = {"torch": torch, "nn": nn, "F": F, "copy": copy}
        exec(compile(self.source, file, "exec"), names)
        self.run = names["run"]

    def forward(self, x):
        return self.run(self, x)


def random_program(seed, steps=9):
    rng = random.Random(seed)
    tensors, lines = ["t0", "t1"], ["t0 = x * 2", "t1 = x.relu()"]
    for _ in range(steps):
        recent = tensors[-3:]
        blanks = {"a": rng.choice(recent), "b": rng.choice(tensors), "k": rng.choice([-2.0, -0.5, 0.5, 1.0, 3.0])}
        if rng.random() < 0.35:
            lines.append(rng.choice(choices(STATEMENTS)).format(**blanks))
        else:
            tensors.append(f"t{len(tensors)}")
            lines.append(f"{tensors[-1]} = {rng.choice(choices(EXPRESSIONS)).format(**blanks)}")
    return Program(lines, tensors).eval()
