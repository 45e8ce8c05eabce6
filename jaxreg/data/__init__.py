"""Build the estimation sample from a frame: columns, keys, row selection, linear problem."""
