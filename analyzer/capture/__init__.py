"""From a model to a Graph: one file per front end, and what they share."""
