"""An open checkpoint, in any format.

Other packages use the public class in `checkpoint`, read what it holds with `contents`, and check
its bytes with `verify`. `each_process` checks and compares the values of every process of a save.
`store_use` notes which step of a store this process has restored.
"""
