# vLLM: 8-bit weights, and inputs left in float. It needs no calibration, and is the base of the other vllm recipes.
target: vllm
activations: none
rules:  # In many models vLLM has no place for their quantized weights. Unlike `skip`, a rule also binds tuning.
  - {role: tower, action: skip}
  - {role: last, action: skip}
