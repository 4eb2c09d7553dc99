"""Helpers that know nothing of trees or arrays: threads, progress, text and the type of JSON.

Other packages may use every module: `threads`, `progress`, `gc_pause`, `text` and `json_type`.
"""
