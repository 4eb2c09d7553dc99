"""Other tools' files and folders, read through the same places as ours.

Other packages use `opening` to read them, `protocol` to find a format's exporter, and `detect`,
`files` and `formats` to look into a folder. `refusals` words a failure to read.
"""
