"""Other tools' runs, which are only read. Each kind lists its steps, and `run` does the rest.

Other packages use `finding` to learn which `run` a folder, a pattern or a list is.
"""
