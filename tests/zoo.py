"""Small models with random weights, for any test. Each function returns (model, example)."""

import torch
from torch import nn

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def tokens(length=8, batch=1):
    ids = torch.randint(5, 100, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def language(class_name, **settings):
    import transformers

    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**{**SMALL, **settings})).eval(), tokens()


def llama(**settings):
    return language("LlamaForCausalLM", **settings)


def bert(**settings):
    return language("BertForSequenceClassification", **settings)


def gpt2(**settings):
    return language("GPT2LMHeadModel", bos_token_id=1, eos_token_id=2, **settings)


def mixtral(**settings):
    return language("MixtralForCausalLM", **{"num_key_value_heads": 2, "num_local_experts": 4, **settings})


def vision(name="resnet18", side=32, **settings):
    import torchvision

    return torchvision.models.get_model(name, weights=None, **settings).eval(), torch.randn(1, 3, side, side)


def detector(name="fasterrcnn_resnet50_fpn", **settings):
    model, _ = vision(name, weights_backbone=None, num_classes=3, min_size=64, max_size=64, **settings)
    return model, ([torch.rand(3, 64, 64)],)


class Residual(nn.Module):
    """stem -> (a -> b) + side -> head"""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
        self.side = nn.Conv2d(8, 16, 1)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = torch.relu(self.norm(self.stem(x)))
        x = torch.relu(self.b(torch.relu(self.a(x))) + self.side(x))
        return self.head(x.mean((2, 3)))


def residual():
    return Residual().eval(), torch.randn(1, 3, 8, 8)


class Lambda(nn.Module):
    """A model from a function of (self, *inputs) and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class OneStageDetector(nn.Module):
    """A detector whose pyramid joins by concatenation, down and up again, and whose boxes are decoded from bins."""

    BINS = 6

    def __init__(self):
        super().__init__()

        def conv(inputs, stride=1):
            return nn.Sequential(nn.Conv2d(inputs, 8, 3, stride, 1), nn.SiLU())

        def block():
            def forward(s, x):
                kept, worked = s.enter(x).chunk(2, 1)
                return s.leave(torch.cat([kept, worked, s.work(worked)], 1))

            return Lambda(forward, enter=conv(16), work=conv(4), leave=conv(16))

        def heads(outputs):
            return nn.ModuleList(nn.Sequential(conv(8), nn.Conv2d(8, outputs, 1)) for _ in range(2))

        self.backbone = nn.ModuleList([conv(3, 2), conv(8, 2), conv(8, 2)])
        self.neck = nn.ModuleDict({"top_down": block(), "reduce": conv(8, 2), "bottom_up": block()})
        self.boxes, self.scores = heads(4 * self.BINS), heads(3)
        self.decode = nn.Conv2d(self.BINS, 1, 1, bias=False).requires_grad_(False)
        self.decode.weight.copy_(torch.arange(self.BINS).view(1, -1, 1, 1))

    def forward(self, x):
        fine = self.backbone[1](self.backbone[0](x))
        coarse = self.backbone[2](fine)
        fine = self.neck.top_down(torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        coarse = self.neck.bottom_up(torch.cat([self.neck.reduce(fine), coarse], 1))
        bins, scores = (
            torch.cat([head(level).flatten(2) for head, level in zip(heads, (fine, coarse), strict=True)], 2)
            for heads in (self.boxes, self.scores)
        )
        distances = self.decode(bins.unflatten(1, (4, self.BINS)).transpose(1, 2).softmax(1)).squeeze(1)
        return torch.cat([distances, scores.sigmoid()], 1)


def one_stage_detector():
    return OneStageDetector().eval(), torch.randn(1, 3, 32, 32)
