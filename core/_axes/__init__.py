"""Maps and scans along the axes of a tree's arrays."""
