import pytest
import torch

from analyzer.capture.inputs import read_example
from quant.runtime.fidelity import measure_fidelity
from tests.zoo import Lambda

BOXES = torch.tensor([[0.0, 0, 3, 4], [10, 10, 20, 20], [5, 0, 9, 30]])


def compared(expected, found):
    model = Lambda(lambda s, x: [{"boxes": expected}], fc=torch.nn.Linear(1, 1))
    return measure_fidelity(model, lambda x: [{"boxes": found}], [read_example(torch.ones(1, 1))])


def test_detections_in_another_order_are_the_same_and_are_no_logits():
    fidelity = compared(BOXES, BOXES.flip(0))
    assert list(fidelity.errors.values()) == [pytest.approx(0, abs=1e-3)]
    assert (fidelity.kl, fidelity.has_collapsed) == (None, False)


def test_lost_detections_count():
    assert compared(BOXES, BOXES[:0]).has_collapsed
    assert compared(BOXES, BOXES[:1]).has_collapsed


def test_empty_outputs_have_no_error_to_show():
    assert compared(BOXES[:0], BOXES[:0]).errors == {}


@pytest.mark.parametrize(("last", "collapsed"), [(torch.inf, False), (1.0, True)])
def test_an_infinity_counts_only_where_the_models_differ(last, collapsed):
    model = Lambda(lambda s, x: (x, torch.tensor([[2.0, torch.inf]])), fc=torch.nn.Linear(1, 1))
    fidelity = measure_fidelity(model, lambda x: (x, torch.tensor([[2.0, last]])), [read_example(torch.ones(1, 2))])
    assert fidelity.has_collapsed == collapsed
