# Convolutions before a transformer, as in DETR and speech models, on ONNX Runtime. They need static scales to run fast.
extends: onnx-transformer
transforms: [fold_batchnorm]
only_if_faster: true
rules:
  - {kind: conv, action: quantize, activations: {mode: static, asymmetric: true, observer: mse, balance: 0}}
  - {role: rpn, action: skip}
  - {role: router, action: skip}
  - {role: expert_gate, action: skip}
  - {role: unused, action: skip}
  - {role: decoding, action: skip}
