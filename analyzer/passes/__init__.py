"""Analyses of a Graph, one per file. `facts.analyze` runs them all. Nothing here imports torch."""
