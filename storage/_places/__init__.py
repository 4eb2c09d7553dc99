"""Where bytes live: local disks, buckets, web servers and the Hub. Nothing here knows a format.

Other packages use `protocol`, `schemes`, `file_range` and `neighbours`, `local_files` to write
one file, and `hub` for the revisions of a repository.
"""
