# The default, and the base of every other recipe: 8-bit weights and inputs, with fragile layers in float.
weights: {bits: 8, granularity: channel}
activations: {bits: 8, mode: static}
skip: [first, last, shortcut, depthwise, rpn, router, expert_gate, embedding, unused, decoding]
