"""An open checkpoint, in any format, and the check of its bytes."""
