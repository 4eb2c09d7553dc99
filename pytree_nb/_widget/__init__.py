"""The interactive browser of trees, checkpoints and stores."""

from .browser import Browser, browse

__all__ = ["Browser", "browse"]
