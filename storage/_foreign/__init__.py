"""Other tools' files and folders, read through the same places as ours.

Other packages use `opening` to read them, and `protocol` to find a format's exporter.
`model_config` reads the configuration beside a model.
"""
