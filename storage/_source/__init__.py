"""What the user named: a live tree, a file, a run or one of its steps.

`source.resolve` turns any of these into a `Source`, which is all that a verb needs. `locations` is
the only module that parses a path, and it also decides whether a destination is a file or a store.
`model_files` holds a model's configuration and its `carried_files`, `provenance` passes those on to
a derived tree, and `pairing` puts several models side by side. `labels` names their indices.
"""
