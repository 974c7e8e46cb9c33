"""Interval analysis: bounds that hold for every input and every value of the weights."""
