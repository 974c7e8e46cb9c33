# vLLM: 8-bit weights, and 8-bit inputs scaled per token at run time. It needs no calibration.
extends: w8a8
target: vllm
activations: {asymmetric: false}
