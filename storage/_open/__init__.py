"""An open checkpoint, in any format: `contents` reads it, and `verify` checks its bytes."""
