# vLLM: MXFP4 weights, rounded by GPTQ, and inputs left in float.
target: vllm
weights: {format: mxfp4, rounding: gptq}
activations: none
