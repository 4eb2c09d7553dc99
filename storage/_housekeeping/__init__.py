"""The chores after training: `thin` a store, `slim` its steps, and `copy` any run into one.

Each gives its plan as `affected` steps. `named_steps` and `destination` read what the user means.
"""
