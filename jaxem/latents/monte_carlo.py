"""An E-step by simulation, for a real z that no rule can integrate."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.latents import sampler
from jaxem.latents.integrand import Integrand, unit_weights
from jaxem.latents.latent import Answer, Inferred, Subject
from jaxem.latents.real import Finding, LogLatent, Real
from jaxem.latents.sampler import Sampler
from jaxem.rows import Rows
from jaxem.tracing import shortcut, without_derivatives
from jaxem.trees import PyTree

# Few rows get more draws each. That also serves a short table whose weights make each row stand for many.
_DRAWS_IN_ALL = 1 << 13
_LEAST_DRAWS, _MOST_DRAWS = 16, 512
# A lone E-step has no other steps to be averaged with.
_FACTOR_IF_ALONE = 8


@dataclass(frozen=True)
class MonteCarlo(Real):
    """A real z of any size and any density, drawn by adaptive Markov chains. A fit averages its steps.

    Attributes:
        log_latent: `(params, z)` to the term that counts once for each group of rows, or else once a row.
        num_draws: for each row or group in a step, rounded up to a power of two. The default follows the data's size.
    """

    shape: tuple[int, ...] = ()
    log_latent: LogLatent | None = None
    _: KW_ONLY
    num_draws: int | None = None
    remembers = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_draws is not None and (not isinstance(self.num_draws, Integral) or self.num_draws < 1):
            raise ValueError(f"num_draws must be a positive integer, but it is {self.num_draws!r}.")

    def default_tolerance(self, dtype: jnp.dtype) -> float:
        return 5e-3

    def num_nodes(self, rows: Rows) -> int:
        wanted = self.num_draws or min(max(_DRAWS_IN_ALL // rows.size, _LEAST_DRAWS), _MOST_DRAWS)
        return max(1 << (int(wanted) - 1).bit_length(), 4)

    def first_state(self, rows: Rows, factor: int = 1) -> Sampler:
        """Return the state to pass as `previous` in the first step of a run."""
        count = factor * self.num_nodes(rows)
        return sampler.at_rest(len(unit_weights(rows)), count // self._orbit_length(count), self.size, rows.dtype)

    def expect(self, subject: Subject, params: PyTree, previous: Sampler | None) -> Inferred:
        """Run the E-step. The next one goes on from the belief's `state`."""
        return self._conclude(subject, params, self._simulate(subject, params, previous))

    def posterior(self, subject: Subject, params: PyTree) -> Answer:
        # With a fixed key, a fit's log-likelihood is the one that `log_likelihood` gives at its parameters.
        finding = self._simulate(subject._replace(key=None), params, None)
        return self._as_answer(finding.log_evidence, finding.cloud.moments())

    def _orbit_length(self, count: int) -> int:
        """Share draws between chains and orbits. The more dimensions, the less a long orbit gains."""
        return min(count // 2, max(2048 >> self.size, 4))

    def _simulate(self, subject: Subject, params: PyTree, previous: Sampler | None) -> Finding:
        factor = _FACTOR_IF_ALONE if previous is None else 1
        count, previous = factor * self.num_nodes(subject.rows), previous or self.first_state(subject.rows, factor)
        key = jax.random.key(0) if subject.key is None else subject.key

        def infer(integrand: Integrand, given: tuple[Sampler, Array]) -> Finding:
            old, numbers = given
            chain_key, bridge_key = jax.random.split(jax.random.fold_in(key, numbers[0]))
            ready = without_derivatives(
                lambda: shortcut(old.age[0] > 0, lambda: old, lambda: sampler.warm_up(integrand, old, chain_key))
            )
            new, orbits = sampler.advance(integrand, ready, self._orbit_length(count), chain_key)
            log_evidence = sampler.log_evidence(integrand, ready, orbits, bridge_key)
            return Finding(log_evidence, jnp.abs(log_evidence), orbits.cloud, new)

        return self._over_units(subject, params, infer, count, (previous, jnp.arange(len(previous.age))))
