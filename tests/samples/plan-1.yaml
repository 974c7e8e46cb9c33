format: quantplan/1
model: {name: GPT2LMHeadModel, fingerprint: 778e91f4d55fbcbd, other_params: 480, other_bytes: 1920}
recipe: int8-attention
frontend: jit
target: any
totals: {layers: 7, quantized: 4, skipped: 3, params: 48736, bytes_before: 194944, bytes_after: 159248, macs: 128000, macs_quantized: 0.8}
warnings: []
transforms: []
layers:
  transformer.wte:
    kind: embedding
    action: skip
    roles: [embedding, tied]
    single_sided: false
    why: 'embedding: a table look-up'
    tied_to: [lm_head]
    module: Embedding
    size: {params: 3200, channels: 100, bytes: 12800}
  transformer.wpe:
    kind: embedding
    action: skip
    roles: [embedding]
    single_sided: false
    why: 'embedding: a table look-up'
    module: Embedding
    size: {params: 32768, channels: 1024, bytes: 131072}
  transformer.h.0.attn.c_attn:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, granularity: channel}
    input: {bits: 8, signed: true}
    why: input may be negative
    module: Conv1D
    size: {params: 3072, channels: 96, bytes: 12288, macs: 24576}
  transformer.h.0.attn.c_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, granularity: channel}
    input: {bits: 8, signed: true}
    why: input may be negative
    module: Conv1D
    size: {params: 1024, channels: 32, bytes: 4096, macs: 8192}
  transformer.h.0.mlp.c_fc:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, granularity: channel}
    input: {bits: 8, signed: true}
    why: input may be negative
    module: Conv1D
    size: {params: 4096, channels: 128, bytes: 16384, macs: 32768}
  transformer.h.0.mlp.c_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    input_range: [-0.1702, .inf]
    weight: {bits: 8, granularity: channel}
    input: {bits: 8, asymmetric: true, signed: true}
    why: input is at least -0.1702 after mul
    module: Conv1D
    size: {params: 4096, channels: 32, bytes: 16384, macs: 32768}
  lm_head:
    kind: linear
    action: skip
    roles: [last, tied]
    single_sided: false
    why: 'last layer: no layer comes after it'
    tied_to: [transformer.wte]
    module: Linear
    size: {params: 3200, channels: 100, bytes: 12800, macs: 25600}
matmuls:
  transformer.h.0.attn/attention_0.scores:
    role: scores
    action: quantize
    left:
      single_sided: false
      input: {bits: 8, signed: true}
    right:
      single_sided: false
      input: {bits: 8, signed: true}
    why: the recipe sets matmuls.scores
    macs: 2048
  transformer.h.0.attn/attention_0.context:
    role: context
    action: quantize
    left:
      single_sided: true
      input_range: [0.0, 1.0]
      input: {bits: 8, signed: false}
    right:
      single_sided: false
      input: {bits: 8, signed: true}
    why: the recipe sets matmuls.context
    macs: 2048
shared_inputs: []
smoothing:
- {producer: transformer.h.0.ln_1, consumers: [transformer.h.0.attn.c_attn]}
- {producer: transformer.h.0.attn.c_attn, consumers: [transformer.h.0.attn.c_proj], aligned: false}
- {producer: transformer.h.0.ln_2, consumers: [transformer.h.0.mlp.c_fc]}
evidence:
- chain:
  - input [-inf, inf]
  layers: [transformer.wte]
- chain:
  - unsqueeze transformers/models/gpt2/modeling_gpt2.py:574 [0, inf]
  layers: [transformer.wpe]
- chain:
  - layer_norm transformers/models/gpt2/modeling_gpt2.py:276 [-inf, inf]
  layers: [transformer.h.0.attn.c_attn]
- chain:
  - scaled_dot_product_attention transformers/integrations/sdpa_attention.py:183 [-inf, inf]
  layers: [transformer.h.0.attn.c_proj]
- chain:
  - layer_norm transformers/models/gpt2/modeling_gpt2.py:307 [-inf, inf]
  layers: [transformer.h.0.mlp.c_fc]
- chain:
  - mul transformers/activations.py:66 [-inf, inf]
  - mul transformers/activations.py:66 [-0.1702, inf]
  layers: [transformer.h.0.mlp.c_proj]
- chain:
  - layer_norm transformers/models/gpt2/modeling_gpt2.py:619 [-inf, inf]
  layers: [lm_head]
