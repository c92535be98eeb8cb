"""The E-step of a stream of sequences. Each piece holds whole ones, and no posterior outlives its piece."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.engine.problem import Problem
from jaxem.engine.scoring import with_subject
from jaxem.form import Params
from jaxem.latents.latent import Inferred
from jaxem.latents.markov.chain import MarkovChain
from jaxem.parts import sum_parts
from jaxem.rows import Rows


def is_piecewise(problem: Problem) -> bool:
    """Tell whether the latent can see only one piece of the rows at a time."""
    return problem.rows.is_streamed and problem.rows.lanes is not None


def infer_by_piece(problem: Problem, params: Params, *, fitting: bool) -> Inferred:
    """Sum the evidence and the counts of the pieces. The marginals are a function, which infers a piece again."""
    latent = problem.model.latent
    assert isinstance(latent, MarkovChain)
    if latent.reads_x(params, jax.tree.map(lambda leaf: leaf[0], problem.rows.data)):
        raise ValueError("data is a Stream, but transitions that depend on the data need their sequences in memory.")
    sums = sum_parts(lambda part: _infer(params, problem, part.rows, fitting)._replace(marginals=None), problem.rows)
    return sums._replace(marginals=jax.tree_util.Partial(_while_fitting if fitting else _as_given, params))  # type: ignore[arg-type]


def _infer(params: Params, problem: Problem, piece: Rows, fitting: bool) -> Inferred:
    latent, problem = problem.model.latent, dataclasses.replace(problem, rows=piece)
    inferred = with_subject(problem, params, lambda subject: latent.expect(subject, params, None), fitting=fitting)
    return inferred._replace(cancelled=jnp.asarray(inferred.cancelled, piece.dtype))


def _while_fitting(params: Params, problem: Problem, piece: Rows) -> Array | None:
    return _infer(params, problem, piece, True).marginals


def _as_given(params: Params, problem: Problem, piece: Rows) -> Array | None:
    return _infer(params, problem, piece, False).marginals
