"""From a model and a recipe to a plan."""
