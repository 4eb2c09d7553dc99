"""The `pytree-nb` command. docs/command-line.md describes its output and exit codes."""

from .command import main

__all__ = ["main"]
