"""Static views: text for a terminal, and HTML that needs no scripts or styles."""
