"""DATA, as inputs for one model."""
