"""scikit-learn's `KMeans`."""

import functools
import warnings
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxem.latents.discrete import Posterior
from jaxem.models import kmeans
from jaxem.rows import Survey
from jaxem.sklearn import runs, seeds
from jaxem.sklearn.runs import Iterate
from jaxem.sklearn.tables import Table, arithmetic, as_table, checked, checked_weights, total

_model = functools.cache(kmeans)


class Clustering(NamedTuple):
    """The outcome of one run."""

    centres: np.ndarray
    labels: np.ndarray
    inertia: float
    num_steps: int


class KMeans(cluster.KMeans):
    """k-means, with the arguments, attributes and methods of `sklearn.cluster.KMeans`.

    NaN is missing: distances are over the observed entries. Both values of `algorithm` run Lloyd's steps, which
    Elkan's only hasten. X is never changed, whatever `copy_x` says, and a sparse X is made dense.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X. A weight of 2 equals a repeated row."""
        self._validate_params()
        X = checked(self, X, accept_sparse="csr")
        if len(X) < self.n_clusters:
            raise ValueError(f"n_samples={len(X)} should be >= n_clusters={self.n_clusters}.")
        random_state, num_runs = check_random_state(self.random_state), self._count_runs()
        with arithmetic(X.dtype):
            table = as_table(X, self.n_clusters, sample_weight)
            survey = table.survey(self.n_clusters)
            best = self._cluster(X, table, survey, random_state)
            # Checking first would be one more wait for the device.
            table.check(_model(self.n_clusters), survey)
            for _ in range(num_runs - 1):
                other = self._cluster(X, table, survey, random_state)
                # Rounding must not choose between runs that found the same clusters.
                if other.inertia < best.inertia * (1 - 8 * np.finfo(X.dtype).eps):
                    best = other
        warn_of_empty_clusters(best.labels, self.n_clusters)
        self.cluster_centers_, self.labels_, self.inertia_, self.n_iter_ = best
        self._n_features_out = self.n_clusters
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the nearest centre of each row."""
        return self._ask(runs.labels, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the inertia of X."""
        evidence = self._ask(runs.evidence, X)
        return -abs(total(evidence, checked_weights(sample_weight, evidence)))

    def transform(self, X: Any) -> np.ndarray:
        """Return the distance from each row to each centre, (N, K)."""
        return self._ask(_distances, X)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit to X, and return its distances to the centres."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _ask(self, question: runs.Question, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = checked(self, X, accept_sparse="csr", reset=False)
        dtype = np.result_type(X, self.cluster_centers_)
        centres = np.asarray(self.cluster_centers_, dtype)
        with arithmetic(dtype):
            return runs.answer(question, _model(len(centres)), {"means": centres}, np.asarray(X, dtype))

    def _count_runs(self) -> int:
        if isinstance(self.init, str) or callable(self.init):
            return self.n_init if self.n_init != "auto" else 1 if self.init == "k-means++" else 10
        if self.n_init not in ("auto", 1):
            message = f"Explicit initial center position passed: there is one run, not n_init={self.n_init}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return 1

    def _cluster(self, X: np.ndarray, table: Table, survey: Survey, random_state: np.random.RandomState) -> Clustering:
        if isinstance(self.init, str) and self.init == "k-means++":
            centres: Any = seeds.plus_plus(table, survey, self.n_clusters, random_state)
        else:
            centres = seeds.filled(self._first_centres(X, table, random_state), survey)
        model, start = _model(self.n_clusters), Iterate({"means": centres}, X.dtype.type(-np.inf))
        run = runs.iterate(
            model, _has_settled, table.rows, survey, start, self.tol, self.max_iter, _labels_and_evidence
        )
        if self.verbose:
            print("Initialization complete")
            for step, bound in enumerate(run.bounds):
                print(f"Iteration {step}, inertia {-bound * total(np.ones(table.size), table.weights)}.")
            if run.converged:
                print(f"Converged at iteration {len(run.bounds) - 1}.")
        labels, scores = (values[: table.size] for values in run.answer)
        return Clustering(run.params["means"], labels, abs(total(scores, table.weights)), len(run.bounds))

    def _first_centres(self, X: np.ndarray, table: Table, random_state: np.random.RandomState) -> np.ndarray:
        if isinstance(self.init, str):
            return X[random_state.choice(len(X), self.n_clusters, replace=False, p=table.shares)]
        if callable(self.init):
            # The original calls it with centred data.
            middle = np.nanmean(X, 0, keepdims=True)
            centres = self.init(X - middle, self.n_clusters, random_state=random_state)
            return self._checked_centres(centres, X, ensure_all_finite="allow-nan") + middle
        return self._checked_centres(self.init, X)

    def _checked_centres(self, centres: Any, X: np.ndarray, **options: Any) -> np.ndarray:
        centres = check_array(centres, dtype=X.dtype, input_name="init", **options)
        problem = f"The shape of the initial centers {centres.shape} does not match the number of"
        if len(centres) != self.n_clusters:
            raise ValueError(f"{problem} clusters {self.n_clusters}.")
        if centres.shape[1] != X.shape[1]:
            raise ValueError(f"{problem} features of the data {X.shape[1]}.")
        return centres


def warn_of_empty_clusters(labels: np.ndarray, count: int) -> None:
    """Warn if fewer than `count` labels occur."""
    if (found := np.count_nonzero(np.bincount(labels))) < count:
        message = f"Number of distinct clusters ({found}) found smaller than n_clusters ({count})."
        warnings.warn(f"{message} X may have too few distinct rows.", ConvergenceWarning, stacklevel=3)


def _labels_and_evidence(posterior: Posterior) -> tuple[Array, Array]:
    return runs.labels(posterior), runs.evidence(posterior)


def _distances(posterior: Posterior) -> Array:
    """The scores are minus the squared distances up to a constant, which the nearest centre's exact one gives."""
    return jnp.sqrt(posterior.scores.max(0, keepdims=True) - posterior.scores - posterior.log_evidence[None]).T


def _has_settled(old: Iterate, new: Iterate, survey: Survey, tol: Array) -> Array:
    """Compare the centres' squared shift with the columns' mean variance. Rounding is no shift."""
    before, after = old.params["means"], new.params["means"]
    rounding = 2 * jnp.finfo(after.dtype).eps * (jnp.abs(after) + jnp.sqrt(-new.bound))
    shifts = jnp.where(jnp.abs(after - before) > rounding, after - before, 0)
    return (shifts**2).sum() <= tol * survey.variances.mean()
