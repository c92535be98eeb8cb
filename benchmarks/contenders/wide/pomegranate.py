"""pomegranate's mixtures. It masks missing entries, but not under a full covariance."""

import torch

from benchmarks.contenders.pomegranate import started
from benchmarks.width.cases import STEPS, Case
from benchmarks.width.timing import Call, Calls, timed, unchecked


@timed
def calls(case: Case) -> Calls:
    if case.gaps and case.model == "full":
        return {}
    torch.set_default_dtype(getattr(torch, case.dtype))
    data, params = torch.from_numpy(case.data()), case.params()
    if case.gaps:
        data = torch.masked.MaskedTensor(data, ~data.isnan())
    known = started(case.model.lower(), params, STEPS)
    return {
        "fit": Call(
            lambda: started(case.model.lower(), params, STEPS).fit(data),
            lambda fitted: fitted.log_probability(data).mean(),
        ),
        "log_likelihood": Call(lambda: known.log_probability(data)),
        "posterior": Call(lambda: known.predict_proba(data)),
        "predict": Call(lambda: known.predict(data)),
        "sample": unchecked(lambda: known.sample(case.n)),
    }
