# Convolutional networks on ONNX Runtime. Tensors stay in 8 bits from one layer to the next, so almost nothing is skipped.
target: onnxruntime
transforms: [fold_batchnorm]
activations: {bits: 8, mode: static, asymmetric: true}
skip: [rpn, router, expert_gate, unused]
