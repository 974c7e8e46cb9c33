# vLLM: FP8 weights, and FP8 inputs scaled per token at run time. It needs no calibration.
extends: fp8
target: vllm
