"""Looking into a model while it runs: its layers' outputs, gradients and updates.

The public names are in `monitor`, `capture` and `reporter`. Trainers build on `callback` and the
options in `context`, and the training loop logs through a `journal`. Porting sees the calls of
`jax_layers`.
"""
