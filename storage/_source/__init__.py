"""What the user named: a live tree, a file, a run or one of its steps.

`source.resolve` turns any of those into a `Source`, which is all that a verb needs. Only
`locations` reads the text of a path, and it also tells a file to save to from a store.
`model_files` holds a model's configuration and tokenizer.
"""
