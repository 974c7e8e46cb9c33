# vLLM: 4-bit weights in groups, rounded by GPTQ, and inputs left in float.
extends: w4a16
target: vllm
weights: {rounding: gptq}
