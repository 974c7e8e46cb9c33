# vLLM: 4-bit weights in groups, rounded by GPTQ, and inputs left in float.
extends: vllm-w8a16
weights: {bits: 4, group_size: 128, rounding: gptq}
