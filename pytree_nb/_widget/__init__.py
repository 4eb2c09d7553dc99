"""The browser in a notebook: the explorer, with live variables, actions and undo on top.

Others may use `browse` and `browser.Browser`. Only the latter imports the notebook's libraries.
"""

from .entry import browse

__all__ = ["browse"]
