"""An open checkpoint, in any format.

Other packages use the public class in `checkpoint`, read what it holds with `contents`, and check
its bytes with `verify`.
"""
