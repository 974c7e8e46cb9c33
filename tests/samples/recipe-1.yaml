extends: int8
target: onnxruntime
transforms: [{name: fold_batchnorm, only: ["layer*"]}, {name: smooth, alpha: 0.8, cache: true}]
weights: {bits: 8, format: int, granularity: channel, rounding: gptq, reduce_range: true}
activations: {bits: 8, mode: static, granularity: tensor, observer: percentile, asymmetric: true}
matmuls: {scores: {bits: 8}, context: {mode: dynamic}, other: {format: fp8}}
skip: [first, last]
rules:
  - {match: "layer4.*", weights: {bits: 4, group_size: 64}}
  - {role: shortcut, kind: conv, action: skip}
  - {tower: pixel_values, after: layer_norm, activations: {granularity: token, balance: 0.5}}
