"""The E-step of a linear Gaussian chain: a square-root Kalman filter and smoother."""

from jaxem.latents.kalman.latent import LinearGaussian

__all__ = ["LinearGaussian"]
