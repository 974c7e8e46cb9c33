# vLLM: 8-bit weights, and 8-bit inputs scaled per token at run time. It needs no calibration.
extends: vllm-w8a16
activations: {bits: 8, granularity: token, asymmetric: false}
