# vLLM: MXFP4 weights, rounded by GPTQ, and MXFP4 inputs, since vLLM rounds those wherever the GPU has kernels for it.
extends: vllm-w8a16
weights: {format: mxfp4, rounding: gptq}
activations: {format: mxfp4}
