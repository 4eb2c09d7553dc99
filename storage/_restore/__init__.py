"""Restoring: match paths, read and check the arrays, and only then load live objects.

Other packages call `restore` with a `match.Request`, and get a `plan.Plan`. Undo copies and puts
back live objects with `holders` and `in_place`. `map_in_place` loads the results of a map in the
same way.
"""
