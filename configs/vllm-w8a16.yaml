# vLLM: 8-bit weights, and inputs left in float. It needs no calibration.
target: vllm
activations: none
