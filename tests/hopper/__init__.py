import jax

ON_CARD = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
