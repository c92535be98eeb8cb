"""hmmlearn."""

from benchmarks.contenders.hmmlearn import started
from benchmarks.width.cases import STEPS, Case
from benchmarks.width.timing import Call, Calls, timed, unchecked


@timed
def calls(case: Case) -> Calls:
    if case.gaps:
        return {}
    data, params = (case.data().reshape(-1, case.d), [case.n] * case.sequences), case.params()
    # Its faster implementation underflows on wide rows.
    way = "scaling" if case.d < 100 else "log"
    known = started(params, STEPS, way)
    return {
        "fit": Call(lambda: started(params, STEPS, way).fit(*data), lambda fitted: fitted.score(*data) / len(data[0])),
        "log_likelihood": Call(lambda: known.score(*data)),
        "posterior": Call(lambda: known.predict_proba(*data)),
        "predict": Call(lambda: known.predict(*data)),
        "sample": unchecked(lambda: known.sample(case.n)),
    }
