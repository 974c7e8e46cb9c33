# vLLM: FP8 weights, and FP8 inputs scaled per token at run time. It needs no calibration.
extends: vllm-w8a16
weights: {format: fp8}
activations: {format: fp8, granularity: token}
