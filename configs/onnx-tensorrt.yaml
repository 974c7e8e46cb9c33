# Networks on TensorRT, by explicit quantization. It has no zero points, so every scale is symmetric.
target: tensorrt
transforms: [fold_batchnorm]
weights: {bits: 8, rounding: gptq}
activations: {bits: 8, mode: static, asymmetric: false, observer: mse}
skip: [rpn, router, expert_gate, unused, decoding]
rules:  # it has no integer kernels for these
  - {kind: embedding, action: skip}
  - {kind: rnn, action: skip}
  - {kind: experts, action: skip}
