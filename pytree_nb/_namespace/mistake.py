"""The error for what a user typed in a magic or a form."""


class Mistake(ValueError):
    """Something in a magic's line or cell that the user can put right."""
