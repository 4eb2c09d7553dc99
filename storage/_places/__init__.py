"""Where bytes live: local disks and buckets. Nothing here knows a format.

Other packages use `protocol`, `schemes` and `file_range`, and `local_files` to write one file.
"""
