"""Parse formula text into terms and expressions, and build the design matrix."""
