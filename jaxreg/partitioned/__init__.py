"""Data in partitions: a PyArrow dataset or a Dask DataFrame."""
