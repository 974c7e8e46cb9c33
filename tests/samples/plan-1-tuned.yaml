format: quantplan/1
model: {name: Sequential, fingerprint: 0c314d0f43376a03, other_params: 9, other_bytes: 36}
recipe: onnx-cnn
frontend: jit
target: onnxruntime
totals: {layers: 2, quantized: 2, skipped: 0, params: 197, bytes_before: 788, bytes_after: 268, macs: 4096, macs_quantized: 1.0}
warnings: []
transforms:
- name: fold_batchnorm
  edits:
  - ['0', '1']
layers:
  '0':
    kind: conv
    action: quantize
    roles: [first]
    single_sided: false
    weight: {bits: 8, granularity: channel, rounding: gptq, reduce_range: true}
    input: {bits: 8, observer: mse, asymmetric: true, signed: true}
    why: measured KL 3.1e-06 alone; input may be negative
    module: Conv2d
    size: {params: 108, channels: 4, bytes: 432, macs: 3456}
  '4':
    kind: linear
    action: quantize
    roles: [last]
    single_sided: true
    input_range: [0.0, .inf]
    weight: {bits: 8, granularity: channel, rounding: gptq, reduce_range: true}
    input: {bits: 8, observer: mse, signed: false}
    why: measured KL 7.8e-07 alone; input is non-negative after relu
    module: Linear
    size: {params: 80, channels: 5, bytes: 320, macs: 640}
matmuls: {}
shared_inputs: []
smoothing: []
evidence:
- chain:
  - input [-inf, inf]
  layers: ['0']
- chain:
  - convolution torch/nn/modules/conv.py:560 [-inf, inf]
  - relu torch/nn/modules/activation.py:143 [0, inf]
  layers: ['4']
measured:
  metric: KL
  goal: float_macs
  budget: 0.0
  tuned: {weight_bits: 8.0, float_macs: 0.0, bytes: 268, damage: 8.32e-06}
  uniform: {weight_bits: 8.0, float_macs: 0.0, bytes: 268, damage: 8.32e-06}
  sensitivity: {'0': 3.06e-06, '4': 7.76e-07}
  setting: int8 weights and int8 inputs
  curve:
  - {weight_bits: 8.0, float_macs: 0.0, bytes: 264, damage: 3.65e-06}
