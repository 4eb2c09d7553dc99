"""The public functions. Each resolves its sources and calls `core` or `storage`.

`@Verb` makes one a magic and a command as well.

The other front ends call `analysis`, `checkpoints`, `housekeeping`, `publishing`, `runs`,
`transforms` and `trees`.
"""
