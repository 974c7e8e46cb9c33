"""Hands plans to other toolkits, and checks the recipes that were written for them."""

from .checker import check
from .exporter import Export, Gap, export_plan
from .replay import Finding

__all__ = ["Export", "Finding", "Gap", "check", "export_plan"]
