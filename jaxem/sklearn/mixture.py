"""scikit-learn's `GaussianMixture`."""

import dataclasses
import functools
import warnings
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxem import models
from jaxem.model import Model
from jaxem.rows import Survey
from jaxem.sklearn import runs, seeds
from jaxem.sklearn.cluster import KMeans, warn_of_empty_clusters
from jaxem.sklearn.covariances import ILL_DEFINED, Regularized, inverted, with_variances
from jaxem.sklearn.runs import Iterate, Run
from jaxem.sklearn.tables import Table, arithmetic, as_table, checked, checked_weights, total

_FITTED = ("weights", "means", "covariances")


class GaussianMixture(mixture.GaussianMixture):
    """A Gaussian mixture, with the arguments, attributes and methods of `sklearn.mixture.GaussianMixture`.

    `fit`, `fit_predict` and `score` also take `sample_weight`. NaN is missing, and is marginalised exactly.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture to the rows of X. A weight of 2 equals a repeated row."""
        self._validate_params()
        X = checked(self, X, ensure_min_samples=2)
        if len(X) < self.n_components:
            raise ValueError(
                f"Expected n_samples >= n_components but got n_components = {self.n_components}, n_samples = {len(X)}"
            )
        given, bound, num_runs = self._given(X), -np.inf, self.n_init
        if self.warm_start and hasattr(self, "converged_"):
            given, bound, num_runs = self._resumed(X), self.lower_bound_, 1
        random_state, tried = check_random_state(self.random_state), []
        with arithmetic(X.dtype):
            table = as_table(X, self.n_components, sample_weight)
            survey = table.survey(self.n_components)
            table.check(self._model, survey)
            for number in range(num_runs):
                params = given if len(given) == len(_FITTED) else self._start(X, table, survey, random_state) | given
                start = Iterate(params | {"reg_covar": X.dtype.type(self.reg_covar)}, X.dtype.type(bound))
                run = runs.iterate(self._model, _gains_little, table.rows, survey, start, self.tol, self.max_iter)
                if not np.isfinite(run.bounds).all():
                    raise ValueError(ILL_DEFINED)
                self._report(number, run, bound)
                tried.append(run)
        # Rounding must not choose between runs that found the same maximum.
        bounds = np.array([_last_bound(run) for run in tried])
        self._adopt(tried[np.argmax(bounds >= bounds.max() - 8 * np.finfo(X.dtype).eps * abs(bounds.max()))])
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(
                "Best performing initialization did not converge. Raise max_iter or tol, or try another start.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit to X, and return the most probable component of each row."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable component of each row."""
        return self._ask(runs.labels, X).astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each row's probability of each component, (N, K)."""
        return self._ask(runs.probabilities, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log density of each row's observed entries."""
        return self._ask(runs.evidence, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the weighted mean of `score_samples`."""
        evidence = self.score_samples(X)
        weights = checked_weights(sample_weight, evidence)
        return total(evidence, weights) / (len(evidence) if weights is None else float(weights.sum()))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.array_api_support = True, False
        return tags

    @property
    def _model(self) -> Model:
        return _regularized_mixture(self.n_components, self.covariance_type)

    def _ask(self, question: runs.Question, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = checked(self, X, reset=False)
        dtype = np.result_type(X, self.means_)
        params = {name: np.asarray(getattr(self, f"{name}_"), dtype) for name in _FITTED}
        model = _regularized_mixture(len(self.means_), self.covariance_type)
        with arithmetic(dtype):
            return runs.answer(question, model, params | {"reg_covar": dtype.type(0)}, np.asarray(X, dtype))

    def _shaped(self, values: Any, name: str, X: np.ndarray) -> np.ndarray:
        count, size = self.n_components, X.shape[1]
        spread = {"full": (count, size, size), "tied": (size, size), "diag": (count, size), "spherical": (count,)}
        shape = {"weights": (count,), "means": (count, size)}.get(name, spread[self.covariance_type])
        values = check_array(values, dtype=[np.float64, np.float32], ensure_2d=False, allow_nd=True, input_name=name)
        if values.shape != shape:
            raise ValueError(f"The parameter '{name}' should have the shape of {shape}, but got {values.shape}")
        return values

    def _resumed(self, X: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self._shaped(getattr(self, f"{name}_"), name, X).astype(X.dtype) for name in _FITTED}

    def _given(self, X: np.ndarray) -> dict[str, np.ndarray]:
        """Return the part of the start that the arguments give."""
        given, kind = {}, self.covariance_type
        if self.weights_init is not None:
            weights = given["weights"] = self._shaped(self.weights_init, "weights", X)
            if weights.min() < 0 or weights.max() > 1:
                raise ValueError(f"The parameter 'weights' should be in the range [0, 1], but got {weights}")
            if abs(weights.sum() - 1) > 1e-6:
                raise ValueError(
                    f"The parameter 'weights' should be normalized, but got sum(weights) = {weights.sum()}"
                )
        if self.means_init is not None:
            given["means"] = self._shaped(self.means_init, "means", X)
        if self.precisions_init is not None:
            try:
                given["covariances"] = inverted(self._shaped(self.precisions_init, f"{kind} precision", X), kind)[0]
            except np.linalg.LinAlgError:
                rule = "symmetric, positive-definite" if kind in ("full", "tied") else "positive"
                raise ValueError(f"'{kind} precision' should be {rule}") from None
        return {name: values.astype(X.dtype) for name, values in given.items()}

    def _start(
        self, X: np.ndarray, table: Table, survey: Survey, random_state: np.random.RandomState
    ) -> dict[str, np.ndarray]:
        """Return the start of `init_params`: components on single rows, or an M-step from a guessed posterior."""
        count, dtype = self.n_components, X.dtype

        def about(means: np.ndarray, variances: np.ndarray) -> dict[str, np.ndarray]:
            covariances = with_variances(variances.astype(dtype), self.covariance_type, count)
            return {"weights": np.full(count, 1 / count, dtype), "means": means, "covariances": covariances}

        least = np.full(X.shape[1], self.reg_covar)
        if self.init_params == "k-means++":
            return about(np.asarray(seeds.plus_plus(table, survey, count, random_state)), least)
        if self.init_params == "random_from_data":
            chances = None if np.ptp(table.shares) == 0 else table.shares
            return about(seeds.filled(X[random_state.choice(len(X), count, replace=False, p=chances)], survey), least)
        if self.init_params == "kmeans":
            centres, labels, *_ = KMeans(count)._cluster(X, table, survey, random_state)
            warn_of_empty_clusters(labels, count)
            rows = table.annotated(labels=labels)
        else:
            shares = random_state.uniform(size=(len(X), count, 1)).astype(dtype)
            centres = np.stack([np.asarray(survey.means)] * count)
            rows = table.annotated(posterior=shares / shares.sum(1, keepdims=True))
        # The M-step needs these only to fill gaps.
        variances = np.asarray(survey.variances)
        rough = about(centres, np.where(variances > 0, variances, 1)) | {"reg_covar": dtype.type(self.reg_covar)}
        return runs.iterate(self._model, _gains_little, rows, survey, Iterate(rough, dtype.type(-np.inf)), 0, 1).params

    def _adopt(self, run: Run) -> None:
        try:
            self.precisions_, self.precisions_cholesky_ = inverted(run.params["covariances"], self.covariance_type)
        except np.linalg.LinAlgError:
            raise ValueError(ILL_DEFINED) from None
        self.weights_, self.means_, self.covariances_ = (run.params[name] for name in _FITTED)
        self.converged_, self.n_iter_ = run.converged, len(run.bounds)
        self.lower_bound_, self.lower_bounds_ = _last_bound(run), list(run.bounds)

    def _report(self, number: int, run: Run, first_bound: float) -> None:
        if not self.verbose:
            return
        print(f"Initialization {number}")
        changes = np.diff(run.bounds, prepend=first_bound)
        for step in range(self.verbose_interval, len(changes) + 1, self.verbose_interval):
            print(f"  Iteration {step}" + f"\t ll change {changes[step - 1]:.5f}" * (self.verbose > 1))
        ending = "converged" if run.converged else "did not converge"
        print(f"Initialization {ending}." + f" lower bound {_last_bound(run):.5f}." * (self.verbose > 1))


@functools.cache
def _regularized_mixture(count: int, kind: str) -> Model:
    return dataclasses.replace(models.mixture(Regularized(kind), count), fixed="reg_covar")


def _gains_little(old: Iterate, new: Iterate, survey: Survey, tol: Array) -> Array:
    return jnp.abs(new.bound - old.bound) < tol


def _last_bound(run: Run) -> float:
    return run.bounds[-1] if len(run.bounds) else -np.inf
