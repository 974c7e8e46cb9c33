"""Recipes, plans and the decisions between them. Nothing here imports torch."""
