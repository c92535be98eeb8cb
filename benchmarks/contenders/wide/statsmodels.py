"""statsmodels' Kalman smoother, which takes missing entries, and one sequence at a time."""

import numpy as np
from statsmodels.tsa.statespace import kalman_smoother

from benchmarks.width.cases import Case
from benchmarks.width.timing import Call, Calls, timed

_NAMES = {
    "design": "emission",
    "obs_intercept": "emission_bias",
    "obs_cov": "emission_covariance",
    "transition": "dynamics",
    "state_intercept": "dynamics_bias",
    "state_cov": "dynamics_covariance",
}


@timed
def calls(case: Case) -> Calls:
    params = {name: value.astype(float) for name, value in case.params().items()}
    matrices, smoothers = {own: params[name] for own, name in _NAMES.items()}, []
    for sequence in case.data().reshape(case.sequences, case.n, case.d):
        smoother = kalman_smoother.KalmanSmoother(case.d, case.k, selection=np.eye(case.k), **matrices)
        smoother.bind(sequence.astype(float))
        smoother.initialize_known(params["initial_mean"], params["initial_covariance"])
        smoother.filter_collapsed = case.d > 10 * case.k
        smoothers.append(smoother)

    def smoothed(output: int) -> Call:
        return Call(lambda: [smoother.smooth(output).smoothed_state.T for smoother in smoothers])

    return {
        "log_likelihood": Call(lambda: sum(smoother.loglike() for smoother in smoothers)),
        "posterior": smoothed(kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV),
        "predict": smoothed(kalman_smoother.SMOOTHER_STATE),
        "filtered": Call(lambda: [smoother.filter().filtered_state.T for smoother in smoothers]),
    }
