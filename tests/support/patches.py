"""Changing a private name for the rest of a process, where no fixture can put it back."""

from unittest import mock


def patch(owner, name, value):
    """Unlike an assignment, it fails if the name has moved, and so cannot stop working unseen."""
    mock.patch.object(owner, name, value).start()
