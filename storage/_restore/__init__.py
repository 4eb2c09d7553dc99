"""Restoring: match paths, read and check the arrays, and only then load live objects."""
