"""scikit-learn's estimators, and the same calls of jaxem's adapters."""

from typing import Any

import numpy as np
from sklearn import cluster, decomposition, mixture

from benchmarks.width.cases import GAUSSIANS, STEPS, Case
from benchmarks.width.timing import Call, Calls, timed, unchecked


@timed
def calls(case: Case) -> Calls:
    if case.gaps:
        return {}
    if case.model == "factors":
        return _factors(case)
    return _kmeans(case, cluster.KMeans) if case.model == "k-means" else _gaussians(case, mixture.GaussianMixture)


@timed
def adapted(case: Case) -> Calls:
    from jaxem.sklearn import GaussianMixture, KMeans

    if case.model in GAUSSIANS:
        return _gaussians(case, GaussianMixture)
    return _kmeans(case, KMeans) if case.model == "k-means" else {}


def _gaussians(case: Case, estimator: Any) -> Calls:
    data, (weights, means, covariances) = case.data(), case.params().values()
    dense = case.model in ("full", "tied")
    precisions = np.linalg.inv(covariances) if dense else 1 / covariances
    start = {"weights_init": weights / weights.sum(), "means_init": means, "precisions_init": precisions}
    started = estimator(case.k, covariance_type=case.model, tol=0, max_iter=STEPS, **start)
    default = estimator(case.k, covariance_type=case.model, random_state=0)

    known = estimator(case.k, covariance_type=case.model, random_state=0)
    known.weights_, known.means_, known.covariances_ = (
        weights.astype(float) / weights.sum(dtype=float),
        means,
        covariances,
    )
    # These precisions are diagonal, so their roots are taken entry by entry.
    known.precisions_cholesky_, known.n_features_in_ = np.sqrt(precisions), case.d
    drawing = estimator(case.k, covariance_type=case.model, random_state=0)
    vars(drawing).update(vars(known))
    known.weights_ = weights
    return {
        "fit": Call(lambda: started.fit(data), lambda fitted: fitted.score(data)),
        "default fit": Call(lambda: default.fit(data), lambda fitted: fitted.score(data)),
        "log_likelihood": Call(lambda: known.score_samples(data)),
        "posterior": Call(lambda: known.predict_proba(data)),
        "predict": Call(lambda: known.predict(data)),
        "sample": unchecked(lambda: drawing.sample(case.n)),
    } | ({"bic": unchecked(lambda: known.bic(data))} if case.everything else {})


def _kmeans(case: Case, estimator: Any) -> Calls:
    data, means = case.data(), case.params()["means"]
    started, default = estimator(case.k, init=means, max_iter=STEPS, tol=0), estimator(case.k, random_state=0)
    known = estimator(case.k, init=means, max_iter=1).fit(means)
    known.cluster_centers_ = means
    return {
        "fit": Call(lambda: started.fit(data), lambda fitted: -fitted.inertia_ / case.n),
        "default fit": Call(lambda: default.fit(data), lambda fitted: -fitted.inertia_ / case.n),
        "log_likelihood": Call(lambda: known.score(data)),
        "predict": Call(lambda: known.predict(data)),
        "transform": Call(lambda: known.transform(data)),
    }


def _factors(case: Case) -> Calls:
    data, params = case.data(), case.params()
    default, known = decomposition.FactorAnalysis(case.k), decomposition.FactorAnalysis(case.k)
    known.mean_, known.components_ = params["mean"], params["loadings"].T
    known.noise_variance_, known.n_features_in_ = params["noise_variances"], case.d
    return {
        "default fit": Call(lambda: default.fit(data), lambda fitted: fitted.score(data)),
        "log_likelihood": Call(lambda: known.score_samples(data)),
        "posterior": Call(lambda: known.transform(data)),
        "predict": Call(lambda: known.transform(data)),
    }
