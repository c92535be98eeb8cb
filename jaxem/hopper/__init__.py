"""Pallas kernels for NVIDIA's Hopper GPUs. Only a fit that runs them imports the modules here."""

import os

import jax


def is_enabled() -> bool:
    """Tell whether the user has asked for the kernels. They are no default, since no card has run them."""
    if os.environ.get("JAXEM_HOPPER_KERNELS") != "1":
        return False
    device = jax.devices()[0]
    if getattr(device, "compute_capability", None) != "9.0" or jax.__version_info__ < (0, 11, 2):
        raise ValueError(
            "JAXEM_HOPPER_KERNELS needs a GPU such as an H100 or an H200, and jax 0.11.2 or later, "
            f"but this is {device.device_kind} with jax {jax.__version__}."
        )
    return True
