"""Porting by example: running two models, to compare them or to find the rules between them.

The public names are in `diff_forward` and `find_rules`. No other package uses this one.
"""
