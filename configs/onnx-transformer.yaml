# Transformers on ONNX Runtime. Their inputs have outliers, so each token gets its own scale, and channels are balanced.
target: onnxruntime
weights: {bits: 8, reduce_range: true, rounding: gptq}  # the fastest kernels are then exact on any x86
activations: {bits: 8, granularity: token, asymmetric: false, balance: 0.5}
skip: []
rules:
  # A norm leaves tokens of one size, so one scale will do, and that has the fastest kernel. Logits need more care.
  - {after: layer_norm, activations: {granularity: tensor, asymmetric: true, balance: 0.7}}
  - {role: last, activations: {granularity: token, asymmetric: false, balance: 0.5}}
  # The rules above win over this file's `skip`, so what stays in float is a rule too.
  - {role: router, action: skip}
  - {role: expert_gate, action: skip}
  - {role: unused, action: skip}
  - {role: decoding, action: skip}
  # The runtime has no fast integer kernels for these, with scales that are computed at run time.
  - {kind: conv, action: skip}
  - {kind: conv_transpose, action: skip}
  - {kind: rnn, action: skip}
