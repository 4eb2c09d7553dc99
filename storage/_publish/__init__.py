"""Models as Hugging Face's libraries keep them: writing a folder, and LoRA adapters.

transformers is asked where it is installed. Other packages call `export_model`, `extract_lora` and
`merge_lora`, and read a `tokenizer`.
"""
