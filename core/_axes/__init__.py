"""Maps and scans along the axes of a tree's arrays.

Other packages use only what `pytree_nb.core` exports from here.
"""
