# Transformers on ONNX Runtime. Their inputs have outliers, so each token gets its own scale, and channels are balanced.
target: onnxruntime
activations: {bits: 8, granularity: token, asymmetric: false, balance: 0.5}
skip: []
rules:
  # One scale per tensor has the fastest kernel. It will do after a norm, which leaves tokens of one size.
  - {after: layer_norm, activations: {granularity: tensor, asymmetric: true, balance: 0.7}}
  # After GELU it costs a little quality, but that input is the widest, and scaling it per token takes a tenth of the time.
  - {after: gelu, activations: {granularity: tensor, asymmetric: true}}
  # Logits need more care.
  - {role: last, activations: {granularity: token, asymmetric: false, balance: 0.5}}
  # Rules win over `skip`, so what stays in float is a rule too.
  - {role: router, action: skip}
  - {role: expert_gate, action: skip}
  - {role: unused, action: skip}
  # The runtime has no fast integer kernels for these, with scales that are computed at run time.
  - {kind: conv, action: skip}
  - {kind: conv_transpose, action: skip}
  - {kind: rnn, action: skip}
