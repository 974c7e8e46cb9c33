# As int8, and both products in attention too.
matmuls:
  scores: {bits: 8}
  context: {bits: 8}
