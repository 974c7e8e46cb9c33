import json

import pytest
import torch
from torch import nn
from torch.nn import functional

import quant
from analyzer import analyze, capture
from quant.evaluation import Comparison, MetricChoice, choose_metric, outputs_of
from tests.zoo import Lambda

CORNERS = torch.tensor([[0.0, 0, 30, 40], [100, 100, 200, 200], [50, 0, 90, 30], [300, 300, 320, 380]])
FOUND = {"boxes": CORNERS, "scores": torch.tensor([0.9, 0.8, 0.7, 0.6]), "labels": torch.tensor([1, 2, 1, 3])}


def compared(output, float_output, metric="auto"):
    comparison = Comparison(MetricChoice(metric, None))
    comparison.add(lambda: output, lambda: float_output)
    return comparison.result()


def table(anchors=40):
    """As YOLO gives: centres, sizes and class scores, along the second axis."""
    centres = torch.arange(anchors).expand(2, 2, -1) * 50.0
    scores = torch.rand(2, 1, anchors) * functional.one_hot(torch.randint(3, (2, anchors)), 3).mT
    return torch.cat([centres, 20 + 10 * torch.rand(2, 2, anchors), scores], 1)


def queries():
    logits = torch.randn(2, 10, 6) * 3
    logits[:, 4:, -1] += 20
    return {"logits": logits, "pred_boxes": torch.rand(2, 10, 4) * 0.8 + 0.1}


def confident(self, x):
    return self.fc(x) + 8 * torch.eye(50)[: len(x)]


def pooled(self, x):
    return functional.normalize(self.fc(x).mean(1))


@pytest.mark.parametrize(
    ("model", "shape", "name", "figure"),
    [
        (nn.Linear(8, 5), (4, 8), "squared error", "agreement"),
        (Lambda(confident, fc=nn.Linear(8, 50)), (16, 8), "KL", "agreement"),
        (nn.Sequential(nn.Linear(8, 5), nn.LogSoftmax(-1)), (4, 8), "KL", "agreement"),
        (nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)), (4, 8), "squared error", None),
        (nn.Sequential(nn.Linear(8, 5), nn.Softmax(-1)), (4, 8), "KL", "agreement"),
        (
            nn.Sequential(nn.Conv2d(3, 5, 2, 2), nn.Upsample(scale_factor=2)),
            (2, 3, 8, 8),
            "squared error",
            "pixel agreement",
        ),
        (Lambda(pooled, fc=nn.Linear(8, 32)), (4, 3, 8), "cosine distance", "cosine"),
        (nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)), (4, 3, 8), "cosine distance", "cosine"),
        (Lambda(lambda s, x: s.fc(x).argmax(-1), fc=nn.Linear(8, 5)), (4, 8), "changed answers", "agreement"),
        (nn.Conv2d(3, 3, 1), (2, 3, 8, 8), "squared error", None),
        (nn.Linear(8, 1), (4, 8), "squared error", None),
    ],
)
def test_the_task_is_told_from_the_data_flow(model, shape, name, figure):
    result = quant.evaluate(model, model, [torch.randn(shape)])
    assert (result.metric, result.damage, result.verdict) == (name, 0, "kept")
    assert result.figures[figure] == 1 if figure else not result.figures


def test_only_other_heads_join_the_damage():
    def forward(self, x):
        features = self.body(x)
        return {"features": features, "logits": self.classes(features), "depth": self.depth(features)}

    model, x = Lambda(forward, body=nn.Linear(4, 4), classes=nn.Linear(4, 3), depth=nn.Linear(4, 1)), torch.randn(2, 4)
    metric = choose_metric("auto", model(x), analyze(capture(model, x)))
    assert (metric.name, metric.judges[1].names) == ("KL + squared error", ["depth"])


def test_kl_and_agreement_are_per_prediction_over_all_batches():
    expected, found = torch.randn(2, 12, 7)
    comparison = Comparison(MetricChoice("kl", None))
    for rows in (slice(2), slice(2, None)):
        comparison.add(found[rows].clone, expected[rows].clone)
    figures = comparison.result().figures
    kl = functional.kl_div(found.log_softmax(-1), expected.softmax(-1), reduction="batchmean")
    assert figures["KL"] == pytest.approx(float(kl), rel=1e-5)
    assert figures["agreement"] == pytest.approx(float((found.argmax(-1) == expected.argmax(-1)).float().mean()))


def test_a_broken_embedder_has_collapsed_though_its_kl_is_tiny():
    expected = functional.normalize(torch.randn(16, 384))
    found = functional.normalize(expected + 1.3 * functional.normalize(torch.randn(16, 384)))
    assert compared(found, expected, "kl").damage < 0.002
    result = compared({"sentence_embedding": found}, {"sentence_embedding": expected})
    assert result.figures["cosine"] == pytest.approx(float(functional.cosine_similarity(found, expected).mean()))
    assert result.has_collapsed


def test_a_regression_that_reads_as_logits_is_not_condemned_by_kl():
    model = nn.Linear(8, 3, bias=False)
    x = torch.randn(4096, 8) * 1e4
    result = quant.evaluate(model, lambda x: model(x) * (1 + 0.02 * torch.randn(len(x), 3)), [x])
    assert (result.figures["KL"] > 0.25, result.verdict) == (True, "kept")


def test_detections_are_matched_in_any_order():
    moved = {"boxes": CORNERS + torch.tensor([0, 0, 0, 10.0]), "scores": FOUND["scores"] - 0.2}
    result = compared([{key: each.flip(0) for key, each in (FOUND | moved).items()}], [FOUND])
    iou = (40 / 50 + 100 / 110 + 30 / 40 + 80 / 90) / 4
    wanted = {"matched": 1, "detections": 4, "new detections": 0, "IoU": iou, "score shift": 0.2}
    assert (result.figures, result.verdict) == (pytest.approx(wanted), "kept")
    assert compared([{key: each.flip(0) for key, each in FOUND.items()}], [FOUND]).damage == 0


@pytest.mark.parametrize("kept", [0, 2])
def test_lost_and_invented_detections_count(kept):
    fewer = [{key: each[:kept] for key, each in FOUND.items()}]
    assert compared(fewer, [FOUND]).figures["matched"] == kept / 4
    assert compared(fewer, [FOUND]).has_collapsed
    assert compared([FOUND], fewer).figures["new detections"] == 4 - kept


def test_boxes_that_are_a_pixel_off_are_no_collapse():
    expected = table()
    found = expected.clone()
    found[:, :4] += torch.randn(2, 4, 40)
    result = compared(found, expected)
    assert (result.metric, result.figures["matched"], result.verdict) == ("box error", 1, "kept")


def test_without_confident_detections_there_is_no_verdict():
    faint = [FOUND | {"scores": FOUND["scores"] / 10}]
    result = compared(faint, faint)
    assert (result.verdict, "finds nothing" in result.warnings[0]) == ("unknown", True)


@pytest.mark.parametrize(("last", "collapsed"), [(torch.inf, False), (1.0, True), (torch.nan, True)])
def test_an_infinity_counts_only_where_the_models_differ(last, collapsed):
    result = compared(torch.tensor([[2.0, last]]), torch.tensor([[2.0, torch.inf]]))
    assert result.has_collapsed == collapsed
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["verdict"] == result.verdict


def test_a_half_model_is_judged_against_its_float32_self():
    model, x = nn.Linear(64, 9).bfloat16(), torch.randn(8, 64)
    exact = quant.evaluate(model, lambda x: functional.linear(x, model.weight.float(), model.bias.float()), [x])
    assert exact.errors == {"output": 0}
    assert quant.evaluate(model, model, [x]).errors["output"] > 1e-3
    assert (model.weight.dtype, model.training) == (torch.bfloat16, True)


@pytest.mark.parametrize(
    ("metric", "make"),
    [
        ("kl", lambda: torch.randn(3, 4, 5)),
        ("kl", lambda: torch.randn(2, 4, 3, 3)),
        ("error", lambda: (torch.randn(3, 4), 50 * torch.randn(2))),
        ("cosine", lambda: torch.randn(3, 20)),
        ("auto", lambda: {"logits": torch.randn(3, 4), "depth": torch.randn(3, 1)}),
        ("auto", table),
        ("auto", queries),
    ],
)
def test_the_probes_gradient_predicts_a_small_damage(metric, make):
    torch.manual_seed(0)
    output = {name: tensor.requires_grad_() for name, tensor in outputs_of(make()).items()}
    change = {name: 1e-3 * tensor.detach().std() * torch.randn_like(tensor) for name, tensor in output.items()}
    change = {name: each.clamp(-1e-3, 1e-3) for name, each in change.items()}
    chosen, generator, squares = choose_metric(metric, output), torch.Generator().manual_seed(0), []
    for _ in range(400):
        gradients = torch.autograd.grad(chosen.probe(output, generator), list(output.values()))
        squares.append(sum(float((g * d).sum()) for g, d in zip(gradients, change.values(), strict=True)) ** 2)
    damage = chosen({name: tensor + change[name] for name, tensor in output.items()}, output)
    assert sum(squares) / len(squares) / 2 == pytest.approx(damage, rel=0.2)


def test_the_users_function_has_no_probe_and_gives_no_verdict():
    x = torch.randn(4, 3)
    result = compared(x + 1, x, lambda output, float_output: (output - float_output).mean())
    assert (result.damage, result.verdict) == (pytest.approx(1), "unknown")
    assert choose_metric(max, x).probe(x, torch.Generator()) is None


@pytest.mark.parametrize(
    ("metric", "message"), [("f1", "no metric 'f1'"), ("boxes", "does not fit"), ("kl", "not fit")]
)
def test_a_metric_that_does_not_fit_is_refused(metric, message):
    with pytest.raises(quant.QuantplanError, match=message):
        choose_metric(metric, torch.randn(4, 1))


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("large", [[3], [3, 7]])
def test_a_regression_with_large_targets_is_not_taken_for_a_classifier(rows, large):
    model = nn.Linear(8, 40)
    model.bias.data[large] = 20
    assert quant.evaluate(model, model, [torch.randn(rows, 8)]).metric == "squared error"


def test_an_offset_does_not_hide_a_regression_s_error():
    model, batches = nn.Linear(8, 1), [torch.randn(32, 8)]
    model.bias.data.fill_(288)
    assert quant.evaluate(model, lambda x: model(x) + 0.01, batches).verdict == "kept"
    result = quant.evaluate(model, lambda x: model(x.flip(0)), batches)
    assert result.errors["output"] < 0.01
    assert result.verdict == "unknown" and "small beside its mean" in result.warnings[0]


def test_one_large_target_does_not_hide_the_loss_of_the_others():
    model, batches = nn.Linear(8, 10), [torch.randn(32, 8)]
    model.bias.data[3] = 12
    assert quant.evaluate(model, lambda x: model(x.flip(0)), batches).verdict == "unknown"


def test_whole_numbers_beside_a_float_output_are_compared():
    model, batches = Lambda(lambda s, x: (s.fc(x).argmax(-1), x), fc=nn.Linear(8, 5)), [torch.randn(32, 8)]
    assert quant.evaluate(model, model, batches).verdict == "kept"
    result = quant.evaluate(model, lambda x: (model(x)[0] + 1, x), batches)
    assert result.verdict == "unknown" and "output.0 have changed in 100%" in result.warnings[0]


def test_a_complex_output_is_judged_by_its_error():
    model = Lambda(lambda s, x: torch.fft.rfft(s.fc(x)), fc=nn.Linear(8, 6))
    result = quant.evaluate(model, lambda x: model(x) * 1.01, [torch.randn(4, 8)])
    assert (result.verdict, result.errors["output"]) == ("kept", pytest.approx(0.01, rel=0.01))
