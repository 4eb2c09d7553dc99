"""An open checkpoint, in any format.

Other packages use the public class in `checkpoint`, read what it holds with `contents`, and check
its bytes with `verify`. `each_process` runs `check` and `diff` on the values of every process of a
save. `store_use` tracks what this process has done with each store.
"""
