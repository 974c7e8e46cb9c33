"""The graph and what can be asked of it. Nothing here imports torch."""
