# Networks on Qualcomm's NPU. Float is slow there, so almost nothing is skipped. With a goal, fragile inputs get 16 bits.
target: qnn
transforms: [fold_batchnorm]
weights: {bits: 8, rounding: gptq}
activations: {bits: 8, mode: static, asymmetric: true, observer: mse}
skip: [router, expert_gate, unused, decoding]
rules:
  - {role: rpn, activations: {bits: 16}}  # its scores choose the regions
  # It has no integer kernels for these.
  - {kind: embedding, action: skip}
  - {kind: rnn, action: skip}
  - {kind: experts, action: skip}
