"""Models of functions that JAX differentiates: those that users write, and networks."""
