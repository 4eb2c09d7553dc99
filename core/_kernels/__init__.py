"""The optional compiled passes over arrays. Other packages use `compiled`.

`loops.h` has the inner loops, `passes.c` the passes that are made of them, and `module.c` the
functions that Python calls. Each has a counterpart in NumPy, which serves when the module was not
built and for the cases that it declines.
"""
