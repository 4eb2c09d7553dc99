"""Where bytes live: local disks, buckets, web servers and the Hub. Nothing here knows a format.

Other packages use `protocol`, `schemes` and `file_range`, `local_files` to write one file, and
`hub` for the revisions of a repository.
"""
