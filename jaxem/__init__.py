"""Expectation-maximization on JAX: write log p(x, z | θ), and `fit` does the rest."""

from jaxem import constraints, families, models
from jaxem.analysis.counting import num_parameters
from jaxem.engine.fit import fit
from jaxem.engine.inference import impute, log_likelihood, posterior, predict, sample
from jaxem.engine.pieces import e_step, lower_bound, m_step, q_function, step
from jaxem.engine.result import FitWarning, Progress, Result, Status
from jaxem.form import Form, Kernel, Setting, Statistics
from jaxem.latents.discrete import Discrete
from jaxem.model import Model

__all__ = [
    "Discrete",
    "FitWarning",
    "Form",
    "Kernel",
    "Model",
    "Progress",
    "Result",
    "Setting",
    "Statistics",
    "Status",
    "constraints",
    "e_step",
    "families",
    "fit",
    "impute",
    "log_likelihood",
    "lower_bound",
    "m_step",
    "models",
    "num_parameters",
    "posterior",
    "predict",
    "q_function",
    "sample",
    "step",
]
