# Transformers on ONNX Runtime. Their inputs have outliers, so each token gets its own scale, and channels are balanced.
target: onnxruntime
weights: {bits: 8, reduce_range: true, rounding: gptq}  # the fastest kernels are then exact on any x86
activations: {bits: 8, granularity: token, asymmetric: false, balance: 0.5}
skip: []
rules:
  # These are rules, so that they outlive the `skip` of a recipe that extends this one.
  - {role: router, action: skip}
  - {role: expert_gate, action: skip}
  - {role: unused, action: skip}
  - {role: decoding, action: skip}
  # The runtime has no fast integer kernels for these, with scales that are computed at run time.
  - {kind: conv, action: skip}
  - {kind: conv_transpose, action: skip}
  - {kind: rnn, action: skip}
