"""Static views: text for a terminal, and HTML that needs no scripts or styles.

Other packages use `show`, the `outline` of a tree, `progress_bars`, and the wording that the magics
and the command share: `messages`. `rows` lays out a table as `show` does, from `leaf_facts`.
"""
