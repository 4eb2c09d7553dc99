"""Noticing the faults of training that raise nothing.

A *check* is a generator. It runs once in each step of an optimizer, when the gradients are ready,
and yields to wait for the next step. Most start at a *survey*, and end at once if they suspect
nothing. That keeps the other steps cheap. `inspector` runs them.
"""
