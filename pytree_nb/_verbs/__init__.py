"""The verbs and their options, declared once for the magic, the command and the widget.

`verb` declares a function to be a verb, and lists the verbs. `options` has the table of options,
and writes a remedy as a flag. `arguments` turns typed words into a function's arguments.
"""
