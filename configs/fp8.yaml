# Language models: FP8 (E4M3) weights, and FP8 inputs scaled per token at run time.
weights: {format: fp8}
activations: {format: fp8, mode: dynamic, granularity: token}
