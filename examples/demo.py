"""Fit real data twice: with a built-in model, and with one written as a single function."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import poisson
from sklearn.datasets import load_iris

import jaxem

# On how many days of 1910-1912 The Times announced 0, 1, ... 9 deaths of women aged 80 and over.
# From Hasselblad (1969), Journal of the American Statistical Association 64.
DAYS = np.array([162, 267, 271, 185, 111, 61, 27, 8, 3, 1])


def built_in_model() -> None:
    """Cluster the irises of Anderson (1935) and Fisher (1936), which scikit-learn ships."""
    iris = load_iris()
    model = jaxem.models.gaussian_mixture(3)
    result = jaxem.fit(model, iris.data)
    clusters = np.asarray(jaxem.predict(model, result.params, iris.data))

    print("A built-in model: three Gaussians for 150 irises (Anderson, 1935; Fisher, 1936)\n")
    print(result)
    print("\nFlowers in each cluster, by the species that the fit never saw:")
    for species, name in enumerate(iris.target_names):
        print(f"  {name:<12}{np.bincount(clusters[iris.target == species], minlength=3)}")


def log_joint(params: dict[str, Array], x: Array, z: Array) -> Array:
    """Return log p(x, z) for a day of kind z with x notices."""
    return jnp.log(params["weights"][z]) + poisson.logpmf(x, params["rates"][z])


def own_model() -> None:
    """Fit two kinds of day to the death notices. Nothing is derived: the M-step is gradient ascent."""
    model = jaxem.Model(
        log_joint,
        latent=jaxem.Discrete(2),
        constraints={"weights": jaxem.constraints.simplex, "rates": jaxem.constraints.positive},
    )
    notices = np.arange(len(DAYS))
    start = {"weights": jnp.array([0.5, 0.5]), "rates": jnp.array([1.0, 3.0])}
    result = jaxem.fit(model, notices, start, weights=DAYS)
    expected = DAYS.sum() * np.exp(jaxem.log_likelihood(model, result.params, notices))

    print("\nA model of your own: two Poissons for daily death notices (Hasselblad, 1969)\n")
    print(result)
    print()
    for label, row in {"notices": notices, "days observed": DAYS, "days expected": expected}.items():
        print(f"  {label:<14}" + "".join(f"{value:5.0f}" for value in row))


if __name__ == "__main__":
    built_in_model()
    own_model()
