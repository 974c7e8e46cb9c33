# llama.cpp: about 4.5 bits for each weight, rounded by GPTQ. A type that does not fit a layer's width gives way to the
# nearest that does. With a goal such as --size, tuning chooses each layer's type instead.
target: llama.cpp
weights: {format: q4_k, rounding: gptq}
activations: none
skip: [router, expert_gate, decoding, unused]
rules:
  # Errors in the head reach the logits with nothing after them to average them out.
  - {role: last, weights: {format: q6_k}}
