"""The read-only browser: its model, its messages and its page. It runs no code of the user's."""
