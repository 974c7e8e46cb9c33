# MLX: 4 bits in groups of 64, as mlx_lm.convert has them, but rounded by GPTQ. With a goal such as --size, tuning chooses
# each layer's width and group size instead.
target: mlx
weights: {format: affine, bits: 4, group_size: 64, rounding: gptq}
activations: none
skip: [router, expert_gate, decoding, unused]
