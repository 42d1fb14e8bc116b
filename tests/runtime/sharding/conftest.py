import jax

# At collection, before any test has started JAX's client.
jax.config.update("jax_num_cpu_devices", 4)
