"""What the pictures draw, against formulas. The notebooks draw them from real fits."""

import dataclasses
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxem
from jaxem import families, models, plot
from jaxem.analysis.selection import Candidate, Selection

pytestmark = pytest.mark.usefixtures("unoptimized")

MIXTURE = models.gaussian_mixture(2)
PARAMS = {
    "weights": np.array([0.3, 0.7]),
    "means": np.array([[0.0, 0.0], [4.0, 1.0]]),
    "covariances": np.array([[[1.0, 0.8], [0.8, 1.0]], [[2.0, -0.5], [-0.5, 0.5]]]),
}
_rng = np.random.default_rng(0)
_parts = map(_rng.multivariate_normal, PARAMS["means"], PARAMS["covariances"], (76, 180))
FRAME = pd.DataFrame(np.concatenate(list(_parts)), columns=["a", "b"])
CHAIN = models.hmm(families.Poisson(), 2)
CHAIN_PARAMS = {"initial": [0.5, 0.5], "transitions": [[0.5, 0.5]] * 2, "rates": [1.0, 6.0]}


@pytest.fixture(autouse=True)
def rendered():
    plt.switch_backend("Agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def result_with(history, num_steps):
    fields = dict.fromkeys((field.name for field in dataclasses.fields(jaxem.Result)), np.zeros((), np.int32))
    return jaxem.Result(**fields | {"params": PARAMS, "history": np.array(history), "num_steps": np.int32(num_steps)})


def test_convergence():
    ax = plt.subplots()[1]
    assert plot.convergence({"one": result_with([-3, -2, np.nan], 1), "two": result_with([-4], 0)}, ax=ax) is ax
    assert [(line.get_label(), list(line.get_ydata())) for line in ax.lines] == [("one", [-3, -2]), ("two", [-4])]


def test_a_result_is_a_table_in_a_notebook():
    params = {"a<b": np.arange(2), "many": np.zeros((5, 6), np.float32)}
    result = dataclasses.replace(result_with([0], 7), params=params, status=np.int32(1), emptied=np.array([0, 1]))
    cells = {name.text: cell for name, cell in ElementTree.fromstring(result._repr_html_())}
    assert cells["status"].text.startswith("MAX_STEPS after 7 steps: it reached")
    assert (cells["emptied"].text, cells["a<b"].findtext("pre")) == ("components [1]", "[0 1]")
    assert cells["many"].findtext("details/summary") == "float32[5, 6]"
    assert dataclasses.replace(result, status=np.zeros(2, int))._repr_html_() is None


def test_ellipses_lie_two_deviations_out():
    ax = plot.mixture(MIXTURE, PARAMS, FRAME, columns=["b", 0])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "a")
    circle = np.c_[np.cos(np.arange(7)), np.sin(np.arange(7))]
    for patch, mean, covariance in zip(ax.patches, PARAMS["means"], PARAMS["covariances"], strict=True):
        offsets = patch.get_patch_transform().transform(circle)[:, ::-1] - mean
        np.testing.assert_allclose((offsets @ np.linalg.inv(covariance) * offsets).sum(1), 4, rtol=1e-4)


def test_pairs_have_the_marginal_densities():
    axes = plot.pairs(MIXTURE, PARAMS, FRAME)
    for j in range(2):
        grid, density = axes[j, j].lines[-1].get_data()
        parts = stats.norm.pdf(grid[:, None], PARAMS["means"][:, j], PARAMS["covariances"][:, j, j] ** 0.5)
        np.testing.assert_allclose(density, parts @ PARAMS["weights"], rtol=1e-4)
        assert len(axes[j, 1 - j].collections[0].get_offsets()) == len(FRAME)


def test_counts_have_a_bar_and_a_probability_each():
    counts, weights = np.arange(8), np.arange(8, 0, -1)
    params = {"weights": [0.5, 0.5], "rates": [1.0, 4.0]}
    ax = plot.mixture(models.mixture(families.Poisson(), 2), params, counts, weights=weights)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], weights / weights.sum())
    np.testing.assert_allclose(ax.lines[1].get_ydata(), stats.poisson.pmf(counts, 4) / 2, rtol=1e-5)


def test_kmeans_is_drawn_from_its_rows():
    axes = plot.pairs(models.kmeans(2), {"means": PARAMS["means"]}, FRAME)
    nearest = ((FRAME.to_numpy()[:, None] - PARAMS["means"]) ** 2).sum(2).argmin(1)
    np.testing.assert_allclose([patch.center for patch in axes[1, 0].patches], FRAME.groupby(nearest).mean())
    assert sum(bar.get_height() * bar.get_width() for bar in axes[0, 0].patches) == pytest.approx(1)


def test_states_share_the_height():
    counts = np.array([2, 3, 9, 4])
    ax = plot.states(CHAIN, CHAIN_PARAMS, counts)
    likelihoods = stats.poisson.pmf(counts[:, None], [1, 6])
    band = ax.collections[0].get_paths()[0]
    for step, share in enumerate(likelihoods[:, 0] / likelihoods.sum(1)):
        assert band.contains_point((step, 0.99 * share))
        assert not band.contains_point((step, 1.01 * share))
    assert 1 < ax.get_ylim()[0] < 2


def test_states_draw_every_outcome_of_a_product():
    model = models.hmm(families.Product({"x": families.Poisson(), "y": families.Poisson()}), 2)
    params = {"initial": [0.5, 0.5], "transitions": np.full((2, 2), 0.5), "x.rates": [1, 6], "y.rates": [2, 3]}
    data = {"x": [2, 3, 9, 4], "y": [1, 0, 5, 2]}
    assert [list(line.get_ydata()) for line in plot.states(model, params, data).lines] == [data["x"], data["y"]]


def test_path_has_a_band_of_two_deviations():
    # Each state is N(0, 1) by itself, and is seen through noise of variance 1, so its posterior is N(y / 2, 1 / 2).
    params = dict.fromkeys(["initial_mean", "dynamics", "dynamics_bias", "emission_bias"], 0.0)
    params |= dict.fromkeys(["initial_covariance", "dynamics_covariance", "emission", "emission_covariance"], 1.0)
    y = np.array([1.0, -2.0, 4.0])
    ax = plot.path(models.linear_gaussian_ssm(1), params, y, column=0)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [y, y / 2], rtol=1e-5)
    steps, edges = ax.collections[0].get_paths()[0].vertices.T
    np.testing.assert_allclose(abs(edges - y[steps.astype(int)] / 2), 2**0.5, rtol=1e-5)


def test_selection_sets_flawed_fits_apart():
    outcomes = {"x": (9.0, 0), "y": (7.0, 0), "z": (1.0, 1)}
    candidates = {name: Candidate(MIXTURE, None, score, 1, rank, "") for name, (score, rank) in outcomes.items()}
    sound, flawed, best = plot.selection(Selection("bic", MIXTURE, None, "y", None, candidates)).lines
    np.testing.assert_array_equal([sound.get_ydata(), flawed.get_ydata()], [[9, 7, np.nan], [np.nan, np.nan, 1]])
    np.testing.assert_array_equal(best.get_xydata(), [[1, 7]])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.mixture(MIXTURE, PARAMS, FRAME, columns="c"), "no column 'c'"),
        (lambda: plot.mixture(MIXTURE, PARAMS, FRAME, columns=[0, 1, 0]), "use pairs"),
        (lambda: plot.mixture(CHAIN, CHAIN_PARAMS, FRAME), "must be a mixture"),
        (lambda: plot.states(MIXTURE, PARAMS, FRAME), "hidden Markov model"),
        (lambda: plot.states(CHAIN, CHAIN_PARAMS, [np.arange(4)]), "one sequence"),
        (lambda: plot.convergence(PARAMS), "what one call of fit returned"),
    ],
)
def test_refusals(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
