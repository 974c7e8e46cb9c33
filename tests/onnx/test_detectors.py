import builtins
import sys
from functools import partial

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import MultiScaleRoIAlign, batched_nms, box_iou, poolers, roi_align

import quant
from quant.sources.models.source import Source
from quant.writers.onnx.files import export_float
from quant.writers.onnx.session import Session
from tests import zoo
from tests.marks import needs_sound_exporter
from tests.runtime.support import calibrated, error

pytestmark = needs_sound_exporter


class Detector(nn.Module):
    """Scores and sizes for each cell of a grid. Bright cells are objects."""

    def __init__(self, suppress):
        super().__init__()
        self.body, self.scores, self.sizes = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 2, 1), nn.Conv2d(8, 2, 1)
        self.body.weight.data.abs_()
        self.scores.weight.data = torch.tensor([0.3, 0.2]).view(2, 1, 1, 1).repeat(1, 8, 1, 1)
        nn.init.constant_(self.scores.bias, -3)
        self.suppress = suppress

    def forward(self, images):
        features = self.body(images).relu()
        return [self.detect(*each) for each in zip(features, self.scores(features), self.sizes(features), strict=True)]

    def detect(self, features, logits, sizes):
        centres = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)) * 4
        sizes = 2 + sizes.flatten(1).T.sigmoid()
        scores, labels = logits.flatten(1).sigmoid().max(0)
        is_object = scores > 0.3
        boxes, scores, labels = (
            torch.cat([centres - sizes, centres + sizes], 1)[is_object],
            scores[is_object],
            labels[is_object],
        )
        kept = self.suppress(boxes, scores, labels, 0.5)[:10]
        pooled = torch.zeros(len(kept), 8) + roi_align(features[None], [boxes[kept]], 1, 0.25, 2).flatten(1)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept], "pooled": pooled}


def in_a_while_loop(boxes, scores, labels, threshold):
    order, kept = scores.argsort(descending=True), []
    while order.numel() > 0:
        kept.append(order[:1])
        order = order[box_iou(boxes[order[:1]], boxes[order]).amax(0) < threshold]
    return torch.cat(kept)


def in_a_for_loop(boxes, scores, labels, threshold):
    return torch.tensor(list(range(len(scores))))


def images(count, share=0.1):
    is_bright = (torch.rand(count, 1, 8, 8) < share).repeat_interleave(4, 2).repeat_interleave(4, 3)
    return torch.rand(count, 3, 32, 32) * is_bright * 2


def test_suppression_in_the_file_serves_for_none_and_for_many(tmp_path):
    model = Detector(batched_nms).eval()
    export_float(model, images(1, share=0), tmp_path / "float.onnx")
    session = Session(tmp_path / "float.onnx")
    for share, count in ((0, range(1)), (0.1, range(1, 11)), (0.9, [10])):
        image = images(1, share)
        [expected] = model(image)
        assert len(expected["boxes"]) in count
        torch.testing.assert_close(session.run({"images": image}), expected)


def test_only_the_modules_that_ask_for_a_count_get_another_len_and_only_while_they_are_traced(tmp_path):
    original, seen = len, set()

    def forward(self, features, boxes):
        found = boxes[boxes[:, 0] > 4]
        pooled = self.pool({"fine": features, "coarse": features[..., ::2, ::2]}, [found], [(32, 32)])
        ones = torch.ones(len(found), 1)
        seen.add(builtins.len)
        return pooled.flatten(1) + ones

    model = zoo.Lambda(forward, pool=MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=16))
    features, corners = torch.randn(1, 3, 8, 8), torch.arange(8.0)[:, None] + torch.tensor([0, 0, 9, 9])
    export_float(model, (features, corners), tmp_path / "model.onnx")
    for boxes in (corners, corners + 2):
        torch.testing.assert_close(Session(tmp_path / "model.onnx")(features, boxes), [model(features, boxes)])
    assert seen == {original}
    assert "len" not in globals() and "len" not in vars(poolers)


def test_a_refusal_prints_nothing_and_leaves_standard_error_to_the_model(tmp_path, capfd):
    def forward(self, x):
        sys.stderr.write("heard\n")
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(quant.QuantplanError, match="data-dependent"):
        export_float(zoo.Lambda(forward), torch.ones(2, 3), tmp_path / "model.onnx")
    printed = capfd.readouterr()
    assert (printed.out, set(printed.err.splitlines())) == ("", {"heard"})


def test_a_quantized_detector_is_judged_image_by_image(tmp_path):
    model, example, path = Detector(batched_nms).eval(), images(1), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="fixes its batch size"):
        quant.export_onnx(calibrated(model, example, "onnx-cnn", [images(8)]), example, path)
    batch = images(6)
    figures = quant.evaluate(model, path, [batch], example=example).figures
    assert figures["detections"] == sum(int((each["scores"] >= 0.5).sum()) for each in model(batch)) > 10
    assert figures["matched"] > 0.9


@pytest.mark.parametrize("suppress", [in_a_while_loop, in_a_for_loop])
def test_suppression_in_python_is_cut_off_at_the_heads(tmp_path, suppress):
    model, example, path = Detector(suppress).eval(), images(1, 0.3), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="loops over what the model found.* is cut there"):
        quant.export_onnx(calibrated(model, example, "onnx-cnn", [images(8)]), example, path)
    found, batch = Session(path), images(3)
    assert found.outputs == ["scores", "sizes"]
    torch.testing.assert_close(found(batch)[0], model.scores(model.body(batch).relu()), atol=0.2, rtol=0)


def at_one_height(self, images):
    """As torchvision's detectors resize."""
    resize = partial(nn.functional.interpolate, mode="bilinear", recompute_scale_factor=True)
    return [self.body(resize(image[None], scale_factor=16 / image.shape[1])).mean((2, 3)) for image in images]


def test_a_list_of_photographs_of_several_sizes_gets_the_size_of_the_first(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for index, size in enumerate([(40, 24), (30, 30), (20, 50)]):
        Image.effect_noise(size, 50).save(folder / f"{index}.png")
    model = zoo.Lambda(at_one_height, body=nn.Conv2d(3, 8, 3)).eval()
    source = Source("torchvision:retinanet_resnet50_fpn", "torchvision", model, ([torch.rand(3, 16, 16)],))
    told = []
    outcome = quant.quantize(source, folder, tmp_path / "model.onnx", check=False, tell=told.append)
    assert any("3x24x40" in each for each in told)
    session, image = Session(outcome.path), torch.rand(3, 24, 40)
    assert list(session.shapes.values()) == [[3, 24, 40]]
    assert error(session([image])[0], model([image])[0].detach()) < 0.05

    with pytest.raises(quant.QuantplanError, match="one size, but the data has 3x8x8, 3x9x9"):
        quant.quantize(model, [([torch.rand(3, side, side)],) for side in (8, 9)], tmp_path / "model.onnx")
