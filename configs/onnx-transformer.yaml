# Transformers on ONNX Runtime. Their inputs have outliers, so scales are computed at run time, and balanced by channel.
target: onnxruntime
activations: {bits: 8, mode: dynamic, asymmetric: true, balance: 0.5}
skip: [router, expert_gate, unused]
rules:
  - {kind: conv, action: skip}  # there is no fast kernel for a convolution with scales computed at run time
