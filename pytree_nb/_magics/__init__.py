"""`%pytree` and `%%pytree`. The magics parse, call and display; the library does the work.

No other package imports it. IPython loads `extension`.
"""
