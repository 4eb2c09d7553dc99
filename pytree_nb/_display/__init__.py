"""Static views: text for a terminal, and HTML that needs no scripts or styles."""

from .show import Overview, show

__all__ = ["Overview", "show"]
