"""Execution support with no statistics: compilation, threads, buffers, chunk sizes, progress."""
