"""The browser on a loopback port, for `pytree-nb browse`. `serving` starts it.

It passes requests to the explorer's read-only table of operations, and adds none.
"""
