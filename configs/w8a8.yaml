# Language models: 8-bit weights, and inputs scaled per token at run time.
activations: {bits: 8, mode: dynamic, granularity: token}
