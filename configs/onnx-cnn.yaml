# Convolutional networks on ONNX Runtime. Tensors stay in 8 bits from one layer to the next, so almost nothing is skipped.
target: onnxruntime
transforms: [fold_batchnorm]
weights: {bits: 8, reduce_range: true, rounding: gptq}  # the fastest kernels are then exact on any x86
activations: {bits: 8, mode: static, asymmetric: true, observer: mse}
skip: [rpn, router, expert_gate, unused, decoding]
only_if_faster: true
rules:  # the runtime has no integer kernels for these
  - {kind: conv_transpose, action: skip}
  - {kind: rnn, action: skip}
