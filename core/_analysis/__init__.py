"""Statistics, differences and checks of trees, computed block by block."""
