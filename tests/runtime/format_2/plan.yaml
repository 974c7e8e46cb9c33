format: quantplan/1
# If the line `# end of plan` is missing below, this file was cut short.
model: {name: Sequential, fingerprint: 52be2be89dc26cdf, dtype: float32, other_params: 13, other_bytes: 52}
recipe: custom
frontend: eager
target: any
totals: {layers: 4, quantized: 4, skipped: 0, params: 59, bytes_before: 236, bytes_after: 161, macs: 144, macs_quantized: 1.0}
warnings: []
transforms: []
layers:
  '0':
    kind: conv
    action: quantize
    roles: [first]
    single_sided: false
    weight: {bits: 3, granularity: group, group_size: 2, asymmetric: true, scale_type: float16}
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
    weight: {bits: 3, granularity: group, group_size: 2, asymmetric: true, scale_type: float16}
    input: {bits: 8, signed: false}
    why: input is non-negative after relu
    module: Linear
    size: {params: 16, channels: 4, bytes: 64, macs: 48}
  '3':
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, format: fp8, granularity: group, group_size: 2, scale_type: float16}
    input: {bits: 8, signed: true}
    why: rule for 3; input may be negative
    module: Linear
    size: {params: 16, channels: 4, bytes: 64, macs: 48}
  '4':
    kind: linear
    action: quantize
    roles: [last]
    single_sided: false
    weight: {bits: 3, granularity: group, group_size: 2, asymmetric: true, scale_type: float16}
    input: {bits: 8, mode: dynamic, balance: 0.5, signed: true}
    why: rule for 4; input may be negative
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
# end of plan
