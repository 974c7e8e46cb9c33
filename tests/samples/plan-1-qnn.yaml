format: quantplan/1
# If the line `# end of plan` is missing below, this file was cut short.
model: {name: Sequential, fingerprint: ab0f35ced38da7b4, dtype: float32, other_params: 6, other_bytes: 24}
recipe: custom
frontend: jit
target: qnn
integer_ops: [add, max_pool, mul, hardswish, silu, leaky_relu, global_pool, cat, split, upsample, copy, reshape]
totals: {layers: 2, quantized: 2, skipped: 0, params: 50, bytes_before: 200, bytes_after: 100, macs: 80, macs_quantized: 1.0}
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
    weight: {bits: 8, granularity: channel, rounding: gptq}
    input: {bits: 8, observer: mse, asymmetric: true, signed: true}
    why: input may be negative
    module: Conv2d
    size: {params: 12, channels: 4, bytes: 48, macs: 48}
  '4':
    kind: linear
    action: quantize
    roles: [last]
    single_sided: true
    input_range: [0.0, .inf]
    weight: {bits: 8, granularity: channel, rounding: gptq}
    input: {bits: 16, observer: mse, signed: false}
    why: rule for role last; input is non-negative after relu
    module: Linear
    size: {params: 32, channels: 2, bytes: 128, macs: 32}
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
# end of plan
