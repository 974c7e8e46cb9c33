"""Folders that mlx-lm loads."""

from .writer import MlxWriter

__all__ = ["MlxWriter"]
