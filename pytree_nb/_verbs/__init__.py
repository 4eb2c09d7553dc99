"""The verbs and their options, declared once for the magic, the command and the widget.

`verb` declares a function to be a verb, and lists all that are. `options` has each option, and
`arguments` turns typed words into a function's arguments. `spelling` writes a remedy as a flag.
"""
