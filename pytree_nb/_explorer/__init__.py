"""The read-only browser: its model, its messages and its page. It needs no notebook.

A front end opens subjects (`subjects`, `sweep`), gives them to an `Explorer` (`explorer`), and
passes each request of the page (`static/`) to `Explorer.answer`. `messages` declares what they
exchange. No operation here runs code, writes, or opens anything but the subjects, the runs of a
sweep, and their steps.

A front end that adds operations also uses `operations`, `replies`, `wire`, `python_text` and
`weak_leaves`. The report also uses `timeline`. `assets` packs the page's files.
"""
