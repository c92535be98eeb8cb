"""Adaptive Markov chains on each unit's posterior, with two moves.

Langevin steps work in any dimension. The other move lays a lattice through the chain's state, on the unit cube of
a fitted logistic distribution, and draws the next state from it. The lattice is an orbit of a finite group, so that is
a Gibbs step, and the weighted orbit gives unbiased expectations. In few dimensions their error is a quadrature's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import linalg
from jaxem.latents.integrand import Density, Integrand
from jaxem.latents.modes import apply, rough_peaks
from jaxem.latents.real import Cloud, rises
from jaxem.tracing import without_derivatives

_WARM_UP_ROUNDS = 24
_WARM_UP_ORBIT = 8
_LANGEVIN_STEPS = 2
_ACCEPTANCE = 0.55


class Sampler(NamedTuple):
    """The state of C chains for each of U units.

    Attributes:
        chains: (U, C, d).
        centre, root, whitener: the running mean of the posterior, a root of its covariance, and that root's inverse.
        stride: (U,) the length of a Langevin step along each whitened axis.
        age: (U,) the number of rounds since the warm-up began.
    """

    chains: Array
    centre: Array
    root: Array
    whitener: Array
    stride: Array
    age: Array


class Orbits(NamedTuple):
    """The nodes of all chains' orbits, and the estimate of log p(x), (U, C), that each orbit gives."""

    cloud: Cloud
    log_estimates: Array


def at_rest(num_units: int, num_chains: int, size: int, dtype: jnp.dtype) -> Sampler:
    """Return a state that has yet to `warm_up`."""
    chains, matrices = jnp.zeros((num_units, num_chains, size), dtype), jnp.zeros((num_units, size, size), dtype)
    return Sampler(
        chains, chains[:, 0], matrices, matrices, jnp.ones(num_units, dtype), jnp.zeros(num_units, jnp.int32)
    )


def warm_up(integrand: Integrand, sampler: Sampler, key: Array) -> Sampler:
    """Start the chains at the modes, with the curvature there if there is one, and let them settle."""
    peak = rough_peaks(integrand, sampler.chains.shape[2])
    chains = jnp.broadcast_to(peak.mode[:, None], sampler.chains.shape)
    sampler = sampler._replace(chains=chains, centre=peak.mode, root=peak.root, whitener=peak.whitener)
    return lax.fori_loop(
        0, _WARM_UP_ROUNDS, lambda _, state: advance(integrand, state, _WARM_UP_ORBIT, key)[0], sampler
    )


def advance(integrand: Integrand, sampler: Sampler, length: int, key: Array) -> tuple[Sampler, Orbits]:
    """Make both moves, and adapt. Only the orbits' weights have derivatives."""
    wander_key, lattice_key, choice_key = jax.random.split(jax.random.fold_in(key, sampler.age[0]), 3)
    moved = without_derivatives(lambda: _wander(integrand, sampler, wander_key))
    orbits = _orbits(integrand, moved, moved.chains, length, lattice_key)
    return _adapt(moved, lax.stop_gradient(orbits.cloud), choice_key), orbits


def log_evidence(integrand: Integrand, sampler: Sampler, orbits: Orbits, key: Array) -> Array:
    """Estimate log p(x) by a geometric bridge between the chains' orbits and orbits that are drawn afresh."""
    known = lax.stop_gradient(orbits.log_estimates)

    def draw() -> Array:
        start_key, lattice_key = jax.random.split(jax.random.fold_in(key, sampler.age[0]))
        whitened = _scale(sampler) * jax.random.logistic(start_key, sampler.chains.shape, known.dtype)
        starts = sampler.centre[:, None] + apply(sampler.root, whitened)
        length = orbits.cloud.nodes.shape[1] // known.shape[1]
        return _orbits(integrand, sampler, starts, length, lattice_key).log_estimates

    fresh = jax.nn.logsumexp(without_derivatives(draw) / 2, 1)
    value = jnp.where(jnp.isfinite(fresh), fresh, jax.nn.logsumexp(known / 2, 1)) - jax.nn.logsumexp(-known / 2, 1)
    # The chains are draws from this posterior. Reweighted, they serve for nearby parameters too.
    change = jnp.log(jnp.exp(orbits.log_estimates - known).mean(1))
    return jnp.where(jnp.isfinite(known).all(1), value + change, known[:, 0])


def _orbits(integrand: Integrand, sampler: Sampler, starts: Array, length: int, key: Array) -> Orbits:
    (num_units, num_chains, size), dtype = starts.shape, starts.dtype
    first = apply(sampler.whitener, starts - sampler.centre[:, None]) / _scale(sampler)
    # Odd generators put one point in each stratum of each axis.
    generators = 2 * jax.random.randint(key, (num_units, num_chains, 1, size), 0, length // 2) + 1
    turns = (generators * jnp.arange(1, length)[None, None, :, None] % length).astype(dtype) / length
    eps = jnp.finfo(dtype).eps
    others = jax.scipy.special.logit(jnp.clip((jax.nn.sigmoid(first)[:, :, None] + turns) % 1, eps, 1 - eps))
    nodes = sampler.centre[:, None, None] + apply(sampler.root, _scale(sampler) * others)
    nodes = jnp.concatenate([starts[:, :, None], nodes], 2).reshape(num_units, -1, size)
    logits = jnp.abs(jnp.concatenate([first[:, :, None], others], 2))
    log_proposal = -(logits + 2 * jnp.log1p(jnp.exp(-logits))).sum(3)

    base = sampler.chains[:, 0]
    height = integrand.sum(lambda term, z: term(z), base)
    heights, nodes = rises(integrand, nodes, base)
    heights = jnp.where(jnp.isfinite(height)[:, None], heights, 0)
    scores = heights.reshape(log_proposal.shape) - log_proposal
    totals = jax.nn.logsumexp(scores, 2)
    probabilities = jnp.exp(scores - lax.stop_gradient(totals)[..., None]).reshape(heights.shape)
    probabilities /= probabilities.sum(1, keepdims=True)
    level = lax.stop_gradient(height + (probabilities * jnp.where(probabilities > 0, heights, 0)).sum(1))
    volume = jnp.log(_scale(sampler) * linalg.diagonal(sampler.root)).sum(1) - jnp.log(length)
    return Orbits(Cloud(nodes, probabilities, None, level), totals + (height + volume)[:, None])


def _wander(integrand: Integrand, sampler: Sampler, key: Array) -> Sampler:
    """Take Metropolis-adjusted Langevin steps. Any drift is valid, so the density need not be smooth."""
    base, size = sampler.chains[:, 0], sampler.chains.shape[2]

    def evaluate(term: Density, chains: Array, base: Array) -> tuple[Array, Array]:
        values, gradients = jax.vmap(jax.value_and_grad(term))(chains)
        return values - term(base), gradients

    def step(carry: tuple[Array, ...], index: Array) -> tuple[tuple[Array, ...], None]:
        chains, heights, slopes, stride = carry
        noise_key, choice_key = jax.random.split(jax.random.fold_in(key, index))

        def drift(slopes: Array) -> Array:
            return jnp.clip(stride[:, None, None] * slopes / 2, -3, 3)

        # The first pass stays in place: it only evaluates the chains.
        noise = jax.random.normal(noise_key, chains.shape, chains.dtype)
        move = jnp.where(index > 0, drift(slopes) + noise, 0)
        trials = chains + apply(sampler.root, stride[:, None, None] * move)
        new_heights, gradients = integrand.sum(evaluate, trials, base, cost=chains.shape[1] * (size + 1))
        new_slopes = jnp.nan_to_num(apply(sampler.root.mT, gradients))
        ratios = new_heights - heights + (noise**2 - (move + drift(new_slopes)) ** 2).sum(2) / 2
        chances = jnp.where(jnp.isfinite(ratios), jnp.exp(jnp.minimum(ratios, 0)), 0)
        accepted = (index == 0) | (jax.random.uniform(choice_key, chances.shape, chances.dtype) < chances)
        stride *= jnp.exp(jnp.where(index > 0, _agility(sampler), 0) * (chances.mean(1) - _ACCEPTANCE))
        chains, slopes = (jnp.where(accepted[..., None], *pair) for pair in ((trials, chains), (new_slopes, slopes)))
        return (chains, jnp.where(accepted, new_heights, heights), slopes, stride), None

    zeros = jnp.zeros_like(sampler.chains)
    start: tuple[Array, ...] = sampler.chains, zeros[..., 0], zeros, sampler.stride
    chains, _, _, stride = lax.scan(step, start, jnp.arange(_LANGEVIN_STEPS + 1))[0]
    return sampler._replace(chains=chains, stride=stride)


def _scale(sampler: Sampler) -> float:
    """Return the logistic's scale. At 0.6 it is about a standard normal; few dimensions can afford longer tails."""
    return 0.6 + 0.6 / sampler.chains.shape[2]


def _agility(sampler: Sampler) -> Array:
    """Return a rate of adaptation that dies down, because following the chains biases them."""
    return 1 / (1 + jnp.maximum(sampler.age - _WARM_UP_ROUNDS, 0).astype(sampler.stride.dtype) / 4)


def _adapt(sampler: Sampler, cloud: Cloud, key: Array) -> Sampler:
    """Draw each chain's next state from its orbit, and move the running moments towards the cloud's."""
    num_units, num_chains, size = sampler.chains.shape
    shares = jnp.cumsum(cloud.probabilities.reshape(num_units, num_chains, -1), 2)
    thresholds = jax.random.uniform(key, (num_units, num_chains, 1), shares.dtype) * shares[..., -1:]
    choices = (shares[..., :-1] <= thresholds).sum(2)[..., None, None]
    chains = jnp.take_along_axis(cloud.nodes.reshape(*shares.shape, size), choices, 2)[:, :, 0]

    rate = _agility(sampler)[:, None] * num_chains / (num_chains + 4 * size)
    deviations = cloud.nodes - sampler.centre[:, None]
    whitened, identity = apply(sampler.whitener, deviations), linalg.identity_like(sampler.root)
    excess = (cloud.probabilities[..., None] * whitened).mT @ whitened - identity
    # Correlations are many, so they need more draws than variances do.
    change = identity + rate[..., None] * jnp.where(identity > 0, excess, excess / size)
    # Reversed, the factors are upper triangles like the root, whose diagonal then still gives its determinant.
    upper, inverse = (jnp.flip(part, (1, 2)) for part in linalg.factor(jnp.flip(change, (1, 2))))
    sound = jnp.isfinite(inverse).all((1, 2), keepdims=True)
    return Sampler(
        chains=chains,
        centre=sampler.centre + rate * (cloud.probabilities[..., None] * deviations).sum(1),
        root=jnp.where(sound, sampler.root @ upper, sampler.root),
        whitener=jnp.where(sound, inverse @ sampler.whitener, sampler.whitener),
        stride=sampler.stride,
        age=sampler.age + 1,
    )
