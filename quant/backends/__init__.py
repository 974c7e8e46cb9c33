"""Hands plans to other toolkits, and checks the recipes that were written for them."""

from .checking import check
from .exporting import Export, Gap, export_plan
from .replay import Finding

__all__ = ["Export", "Finding", "Gap", "check", "export_plan"]
