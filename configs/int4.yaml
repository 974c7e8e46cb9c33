# 4-bit weights and inputs, for quantization-aware training. Fragile layers get 8 bits instead of float.
weights: {bits: 4}
activations: {bits: 4, observer: mse}
rules:
  - {role: shortcut, weights: {bits: 8}, activations: {bits: 8}}
  - {role: depthwise, weights: {bits: 8}, activations: {bits: 8}}
