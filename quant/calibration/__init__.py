"""Watches the float model on data, and sets the quantizers of inputs."""
