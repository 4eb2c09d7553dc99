"""Runs, which are checkpoints by step: refs, history, retention and background saves."""
