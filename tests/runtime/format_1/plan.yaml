format: quantplan/1
model: {name: Sequential, fingerprint: 52be2be89dc26cdf, other_params: 13, other_bytes: 52}
recipe: custom
frontend: eager
target: onnxruntime
totals: {layers: 4, quantized: 3, skipped: 1, params: 59, bytes_before: 236, bytes_after: 180, macs: 144, macs_quantized: 0.8333}
warnings: []
transforms: []
layers:
  '0':
    kind: conv
    action: quantize
    roles: [first]
    single_sided: false
    weight: {bits: 8, granularity: channel}
    input: {bits: 8, signed: true}
    why: input may be negative
    module: Conv1d
    size: {params: 6, channels: 3, bytes: 24, macs: 24}
  '2':
    kind: linear
    action: quantize
    roles: []
    single_sided: true
    input_range: [0.0, .inf]
    weight: {bits: 3, granularity: group, group_size: 2}
    input: {bits: 8, signed: false}
    why: rule for 2; input is non-negative after relu
    module: Linear
    size: {params: 16, channels: 4, bytes: 64, macs: 48}
  '3':
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, format: fp8, granularity: channel}
    input: {bits: 8, mode: dynamic, balance: 0.5, signed: true}
    why: rule for 3; input may be negative
    module: Linear
    size: {params: 16, channels: 4, bytes: 64, macs: 48}
  '4':
    kind: linear
    action: skip
    roles: [last]
    single_sided: false
    why: 'last layer: no layer comes after it'
    module: Linear
    size: {params: 8, channels: 2, bytes: 32, macs: 24}
matmuls: {}
shared_inputs: []
smoothing:
- {producer: '2', consumers: ['3']}
- {producer: '3', consumers: ['4']}
evidence:
- chain:
  - input [-inf, inf]
  layers: ['0']
- chain:
  - convolution torch/nn/modules/conv.py:380 [-inf, inf]
  - relu torch/nn/modules/activation.py:143 [0, inf]
  layers: ['2']
- chain:
  - linear torch/nn/modules/linear.py:134 [-inf, inf]
  layers: ['3', '4']
