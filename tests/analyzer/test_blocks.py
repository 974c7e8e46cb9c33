import inspect

import pytest
import torch
from torch import nn

import analyzer
from analyzer.passes.blocks import find_blocks
from tests import zoo
from tests.zoo import Lambda


def blocks_of(model, example):
    example = {**example, "use_cache": False} if isinstance(example, dict) else example
    facts = analyzer.analyze(analyzer.capture(model, example, "eager", for_blocks=True))
    return {block.module: block.needed_until for block in find_blocks(facts.graph, facts.flow).blocks}


def stack(count=6):
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(count))


@pytest.mark.parametrize("make", [zoo.llama, zoo.mixtral])
def test_a_decoder_is_cut_between_its_blocks_and_keeps_one_result_at_a_time(make):
    expected = {"model.embed_tokens": (1,), "model.layers.0": (2,), "model.layers.1": (3,), "lm_head": (3,)}
    assert blocks_of(*make()) == expected


def test_a_result_stays_for_as_long_as_it_is_read():
    def forward(self, x):
        x = early = self.parts[0](x)
        for part in self.parts[1:5]:
            x = part(x)
        return self.parts[5](x + early)

    assert list(blocks_of(Lambda(forward, parts=stack()), torch.ones(1, 4)).values()) == [
        (until,) for until in (5, 2, 3, 4, 5, 5)
    ]


class Telling(nn.Linear):
    def forward(self, x, notes):
        notes.append(x.sin())
        return super().forward(x)


def through_a_side_channel(self, x):
    notes = []
    return self.rest(self.first(x, notes)) + notes[0]


def by_a_choice(self, x):
    x = self.rest(x)
    return self.first(x, []) if x.sum() > 0 else self.first(-x, [])


def in_a_loop(self, x):
    return self.rest(self.rest(x))


@pytest.mark.parametrize("forward", [by_a_choice, in_a_loop])
def test_a_model_whose_pieces_cannot_run_alone_is_one_block(forward):
    model = Lambda(forward, first=Telling(4, 4), rest=nn.Sequential(*stack()))
    assert list(blocks_of(model, torch.ones(1, 4))) == [""]


def test_what_a_block_leaves_in_its_arguments_does_not_prevent_a_cut():
    model = Lambda(through_a_side_channel, first=Telling(4, 4), rest=nn.Sequential(*stack()))
    assert list(blocks_of(model, torch.ones(1, 4)))[:2] == ["first", "rest.0"]


def test_a_very_long_chain_is_one_block():
    assert list(blocks_of(nn.Sequential(*stack(401)), torch.ones(1, 4))) == [""]


def test_capture_is_both_a_function_and_a_package():
    import analyzer.capture.inputs as inputs

    assert inputs.__name__ == "analyzer.capture.inputs"
    assert list(inspect.signature(analyzer.capture).parameters)[:2] == ["model", "example"]
