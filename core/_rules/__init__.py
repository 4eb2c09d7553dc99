"""Rules that move weights from one layout into another, and back.

Other packages use `rules`, and `remapped` for the source that they give.
"""
