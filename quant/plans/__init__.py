"""Recipes and plans, and their YAML. None of it needs torch."""
