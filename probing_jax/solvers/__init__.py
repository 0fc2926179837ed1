"""The numerical methods behind the probes: pure JAX functions over one layer's activations."""
