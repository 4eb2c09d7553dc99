"""Callbacks and plugins for trainers. Each module imports its own trainer's library."""
