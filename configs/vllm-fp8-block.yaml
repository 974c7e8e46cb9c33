# vLLM: FP8 weights in blocks of 128 by 128, rounded by GPTQ, and FP8 inputs scaled in groups of 128 at run time.
extends: vllm-w8a16
weights: {format: fp8, granularity: block, rounding: gptq}
activations: {format: fp8, granularity: group}
