"""Expectation-maximization on JAX: write log p(x, z | θ), and `fit` does the rest."""

import importlib
from types import ModuleType

from jaxem import constraints, families, models
from jaxem.analysis.checking.checker import check_model
from jaxem.analysis.counting import num_parameters
from jaxem.analysis.criteria import aic, bic, icl
from jaxem.analysis.errors import parameter_covariance, standard_errors
from jaxem.analysis.resampling import bootstrap
from jaxem.analysis.selection import select
from jaxem.engine.fit import fit
from jaxem.engine.inference import impute, log_likelihood, posterior, predict
from jaxem.engine.online import online_em
from jaxem.engine.pieces import e_step, lower_bound, m_step, q_function, step
from jaxem.engine.result import FitWarning, Progress, Result, Status
from jaxem.engine.sequential import filtered, forecast, pair_posterior, sample_posterior
from jaxem.engine.simulation import sample
from jaxem.form import Form, Kernel, Setting, Statistics
from jaxem.latents.discrete import Discrete
from jaxem.latents.exact import Exact
from jaxem.latents.kalman import LinearGaussian
from jaxem.latents.latent import Forecast, Normal
from jaxem.latents.markov.chain import MarkovChain
from jaxem.latents.monte_carlo import MonteCarlo
from jaxem.latents.quadrature import Laplace, Quadrature
from jaxem.model import Model
from jaxem.scale.stream import Chunk, Stream
from jaxem.storage import load, save

__all__ = [
    "Chunk",
    "Discrete",
    "Exact",
    "FitWarning",
    "Forecast",
    "Form",
    "Kernel",
    "Laplace",
    "LinearGaussian",
    "MarkovChain",
    "Model",
    "MonteCarlo",
    "Normal",
    "Progress",
    "Quadrature",
    "Result",
    "Setting",
    "Statistics",
    "Status",
    "Stream",
    "aic",
    "bic",
    "bootstrap",
    "check_model",
    "constraints",
    "e_step",
    "families",
    "filtered",
    "fit",
    "forecast",
    "icl",
    "impute",
    "load",
    "log_likelihood",
    "lower_bound",
    "m_step",
    "models",
    "num_parameters",
    "online_em",
    "pair_posterior",
    "parameter_covariance",
    "posterior",
    "predict",
    "q_function",
    "sample",
    "sample_posterior",
    "save",
    "select",
    "standard_errors",
    "step",
]


def __getattr__(name: str) -> ModuleType:
    # These need packages that jaxem does not, so they are imported on first use.
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"jaxem.{name}")
    raise AttributeError(f"module 'jaxem' has no attribute {name!r}")
