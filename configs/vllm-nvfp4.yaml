# vLLM: NVFP4 weights, rounded by GPTQ, and inputs left in float.
extends: vllm-w8a16
weights: {format: nvfp4, rounding: gptq}
