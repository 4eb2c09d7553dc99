"""The error for what a user typed in a magic or a form."""

from ..core._remedies import RedactedError


class Mistake(RedactedError, ValueError):
    """Something in a magic's line or cell that the user can put right."""
