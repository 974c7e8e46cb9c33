# vLLM: NVFP4 weights, rounded by GPTQ, and NVFP4 inputs.
extends: vllm-nvfp4
activations: {format: nvfp4}
