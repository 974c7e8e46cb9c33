"""Plans that come from measurement."""

from .search import tune

__all__ = ["tune"]
