"""Pictures of a plan, and the HTML report. Importing this loads neither torch nor matplotlib."""

from .page import write_report
from .pictures import draw

__all__ = ["draw", "write_report"]
