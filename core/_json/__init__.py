"""Trees as JSON records, as checkpoints store them."""
