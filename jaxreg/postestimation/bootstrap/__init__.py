"""The pairs, cluster and wild bootstrap."""
