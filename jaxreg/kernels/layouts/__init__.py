"""Layouts that split rows into tiles: dense or ragged under `jit`, or chunked from the host."""
