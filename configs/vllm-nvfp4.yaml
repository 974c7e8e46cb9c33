# vLLM: NVFP4 weights, rounded by GPTQ, and inputs left in float.
target: vllm
weights: {format: nvfp4, rounding: gptq}
activations: none
