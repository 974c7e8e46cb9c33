# Language models: 4-bit weights in groups, and inputs left in float.
weights: {bits: 4, granularity: group, group_size: 128}
activations: none
