"""Where bytes live: local disks and buckets. Nothing here knows a format."""
