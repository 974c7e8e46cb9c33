# Language models on ONNX Runtime: 4-bit weights in groups with zero points, for its kernel that reads packed weights.
target: onnxruntime
weights: {bits: 4, group_size: 32, asymmetric: true, scale_type: float16, rounding: gptq}
activations: none
skip: [router, expert_gate, unused, decoding]
rules:  # the runtime has no such kernel for these
  - {kind: conv, action: skip}
  - {kind: conv_transpose, action: skip}
  - {kind: rnn, action: skip}
