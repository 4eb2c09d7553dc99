"""Rules that move weights from one layout into another, and back.

Other packages use `rules`, `remapped` for the source that they give, `leaves` to know an array that
they made, and `path_pattern` to suggest one.
"""
