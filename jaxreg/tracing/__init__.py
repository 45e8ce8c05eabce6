"""All code that reads a jaxpr, and so depends on JAX's primitives."""
