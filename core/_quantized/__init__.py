"""Weights that are kept as codes and scales: finding them in a tree, and decoding them lazily.

Other packages call `search`. `weights` has the types that it takes and gives.
"""
