"""Models as Hugging Face's libraries keep them: writing a folder, and merging an adapter.

Neither library is imported for that. Other packages call `export_model` and `merge_lora`.
"""
