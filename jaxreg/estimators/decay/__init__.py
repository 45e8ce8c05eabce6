"""The distance-decay production function."""
