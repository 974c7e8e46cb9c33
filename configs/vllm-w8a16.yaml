# vLLM: 8-bit weights, and inputs left in float. It needs no calibration, and is the base of the other vllm recipes.
target: vllm
activations: none
# vLLM builds many vision and sound towers without a place for quantized weights.
skip: [first, last, shortcut, depthwise, rpn, router, expert_gate, embedding, unused, decoding, tower]
