format: quantplan/1
# If the line `# end of plan` is missing below, this file was cut short.
model:
  name: LlamaForCausalLM
  fingerprint: dd489045776463f4
  dtype: float32
  libraries: {transformers: 5.27.1}
  other_params: 384
  other_bytes: 1536
recipe: custom
frontend: jit
target: vllm
totals: {layers: 9, quantized: 7, skipped: 2, params: 140672, bytes_before: 562688, bytes_after: 197160, macs: 1036288, macs_quantized: 0.9012}
warnings: []
transforms: []
layers:
  model.embed_tokens:
    kind: embedding
    action: skip
    roles: [embedding]
    single_sided: false
    why: 'embedding: a table look-up'
    module: Embedding
    size: {params: 12800, channels: 100, bytes: 51200}
  model.layers.0.self_attn.q_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, format: fp8, granularity: block, group_size: 128, rounding: gptq}
    input: {bits: 8, format: fp8, mode: dynamic, granularity: group, group_size: 128, signed: true}
    why: input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  model.layers.0.self_attn.k_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, format: fp8, granularity: block, group_size: 128, rounding: gptq}
    input: {bits: 8, format: fp8, mode: dynamic, granularity: group, group_size: 128, signed: true}
    why: input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  model.layers.0.self_attn.v_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, format: fp8, granularity: block, group_size: 128, rounding: gptq}
    input: {bits: 8, format: fp8, mode: dynamic, granularity: group, group_size: 128, signed: true}
    why: input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  model.layers.0.self_attn.o_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 8, format: fp8, granularity: block, group_size: 128, rounding: gptq}
    input: {bits: 8, format: fp8, mode: dynamic, granularity: group, group_size: 128, signed: true}
    why: input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  model.layers.0.mlp.gate_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 4, format: nvfp4, granularity: group, group_size: 16, rounding: gptq}
    input: {bits: 4, format: nvfp4, granularity: group, group_size: 16, signed: true}
    why: rule for *.mlp.*; input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  model.layers.0.mlp.up_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 4, format: nvfp4, granularity: group, group_size: 16, rounding: gptq}
    input: {bits: 4, format: nvfp4, granularity: group, group_size: 16, signed: true}
    why: rule for *.mlp.*; input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  model.layers.0.mlp.down_proj:
    kind: linear
    action: quantize
    roles: []
    single_sided: false
    weight: {bits: 4, format: nvfp4, granularity: group, group_size: 16, rounding: gptq}
    input: {bits: 4, format: nvfp4, granularity: group, group_size: 16, signed: true}
    why: rule for *.mlp.*; input may be negative
    module: Linear
    size: {params: 16384, channels: 128, bytes: 65536, macs: 131072}
  lm_head:
    kind: linear
    action: skip
    roles: [last]
    single_sided: false
    why: rule for role last
    module: Linear
    size: {params: 12800, channels: 100, bytes: 51200, macs: 102400}
matmuls:
  model.layers.0.self_attn/attention_0.scores:
    role: scores
    action: quantize
    left: {single_sided: false}
    right:
      single_sided: false
      input: {bits: 8, format: fp8, signed: true}
    why: its keys come from the KV cache, and the recipe sets kv_cache
    macs: 8192
    among: 2
  model.layers.0.self_attn/attention_0.context:
    role: context
    action: quantize
    left:
      single_sided: true
      input_range: [0.0, 1.0]
    right:
      single_sided: false
      input: {bits: 8, format: fp8, signed: true}
    why: its values come from the KV cache, and the recipe sets kv_cache
    macs: 8192
    among: 2
shared_inputs:
- [model.layers.0.self_attn.q_proj, model.layers.0.self_attn.k_proj, model.layers.0.self_attn.v_proj]
- [model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj]
smoothing:
- {producer: model.layers.0.input_layernorm, consumers: [model.layers.0.self_attn.q_proj, model.layers.0.self_attn.k_proj, model.layers.0.self_attn.v_proj]}
- {producer: model.layers.0.self_attn.v_proj, consumers: [model.layers.0.self_attn.o_proj]}
- {producer: model.layers.0.post_attention_layernorm, consumers: [model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj]}
- {producer: model.layers.0.mlp.up_proj, consumers: [model.layers.0.mlp.down_proj]}
- {producer: model.norm, consumers: [lm_head]}
evidence:
- chain:
  - input [-inf, inf]
  layers: [model.embed_tokens]
- chain:
  - mul transformers/models/llama/modeling_llama.py:67 [-inf, inf]
  layers: [model.layers.0.self_attn.q_proj, model.layers.0.self_attn.k_proj, model.layers.0.self_attn.v_proj, model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj, lm_head]
- chain:
  - scaled_dot_product_attention transformers/integrations/sdpa_attention.py:183 [-inf, inf]
  layers: [model.layers.0.self_attn.o_proj]
- chain:
  - mul transformers/models/llama/modeling_llama.py:164 [-inf, inf]
  layers: [model.layers.0.mlp.down_proj]
# end of plan
