"""Seeded simulations of how often jaxreg's tests reject a true null hypothesis."""
