"""Online (stepwise) EM: a step on each mini-batch, blended into the parameters at a falling rate.

Parameters are the one thing that every model has to blend: sufficient statistics may be missing, or hold only at the
parameters that gave them. Every constraint is convex, so a blend meets it. The two agree to first order, if each
component has enough rows in a batch; so batches grow until each has.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem import trees
from jaxem.engine.arguments import as_key, require_count, require_model, typed_key
from jaxem.engine.fit import fit
from jaxem.engine.intake import take_in
from jaxem.engine.pieces import counted_step
from jaxem.engine.result import FitWarning, Result
from jaxem.form import Params
from jaxem.latents.latent import Sequential
from jaxem.model import Model
from jaxem.parts import leading
from jaxem.scale.batches import Pilot, interleaved
from jaxem.scale.reader import Reader
from jaxem.scale.stream import Stream, refuse_beside_stream

_MOST_BYTES = 1 << 27
# With fewer batches in a pass, so few steps would not get near the maximum.
_LEAST_BATCHES = 8
_GROWTH = 4
_ROWS_A_COMPONENT = 32


def online_em(
    model: Model,
    data: Any,
    init: Params | Result | None = None,
    *,
    key: Array | int | None = None,
    weights: Any = None,
    labels: Any = None,
    fixed: Any = (),
    passes: int = 2,
    batch_size: int | None = None,
) -> Params:
    """Return parameters near a maximum, from a few passes over many independent rows.

    One more pass comes first, which counts the rows and draws a sample for the start. The other arguments are
    those of `fit`. It runs eagerly, and has no derivative.

    Args:
        passes: how many times each row takes part in a step.
        batch_size: the fewest rows in a step. The default grows with the rows and the parameters.
    """
    require_model(model)
    require_count("passes", passes, least=1, most=10**6)
    require_count("batch_size", 1 if batch_size is None else batch_size, least=1, most=10**9)
    if isinstance(model.latent, Sequential):
        raise ValueError("model is a sequence model, but online_em needs independent rows. Use fit.")
    if trees.is_traced((data, init, key, weights, labels)):
        raise ValueError("online_em cannot run under jit, vmap or grad. Use fit, or step on each batch.")
    if isinstance(data, Stream):
        refuse_beside_stream(weights=weights, labels=labels)
    stream = data if isinstance(data, Stream) else interleaved(data, weights, labels)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(typed_key(as_key(key)))))
    reader, pilot = Reader(model, stream, rng.permutation(stream.num_chunks)), Pilot(rng)
    # The reader has prepared the rows.
    bare = dataclasses.replace(model, prepare=None)

    def step(params: Params, batch: Any, weights: np.ndarray, labels: Any) -> tuple[Params, Array]:
        with leading("In a mini-batch: "):
            problem, params, *_ = take_in(bare, params, batch, weights=weights, labels=labels, fixed=fixed, num_runs=1)
            return counted_step(problem, params, None)

    try:
        reader.measure(pilot.observe)
        sample, own, known = pilot.rows()
        sample = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), sample, reader.example[0])
        with warnings.catch_warnings(), leading("In a sample of the rows: "):
            warnings.simplefilter("ignore", FitWarning)
            beside = {"weights": own * abs(pilot.total / own.sum()), "labels": known if known.max() >= 0 else None}
            start = fit(bare, sample, init, key=key, fixed=fixed, tol=0, max_steps=0, **beside).params
        params, finished = _iterate(step, reader, pilot, start, passes, batch_size)
    finally:
        reader.rest()
    return params if finished else fit(model, data, params, weights=weights, labels=labels, fixed=fixed).params


def _iterate(
    step: Callable[..., tuple[Params, Array]],
    reader: Reader,
    pilot: Pilot,
    start: Params,
    passes: int,
    size: int | None,
) -> tuple[Params, bool]:
    """Also say whether mini-batches could do the whole job."""
    # In float32, the late small moves would be lost.
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64 if leaf.dtype.kind == "f" else None), start)
    example = jax.tree.leaves(reader.example[0])
    enough = _ROWS_A_COMPONENT + sum(leaf.size for leaf in example)
    most = min(reader.size // _LEAST_BATCHES, max(_MOST_BYTES // sum(leaf.nbytes for leaf in example), size or 0))
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    size = least = size or max(min(max(8 * count, reader.size // 256), 1 << 16, most), 512)
    done, budget, memory, shares = 0, passes * reader.size, 0.0, None
    while done < budget and least <= most:
        batch, weights, labels = reader.around(done, size)
        weights = np.ones(size, reader.dtype) if weights is None else weights
        done, weight = done + size, weights.sum(dtype=np.float64)
        if not pilot.resembles(batch, weights):
            size = least = size * _GROWTH
            if least > most:
                warnings.warn(
                    "The chunks are not alike, so that no mini-batch stands for all rows, and online_em goes on as "
                    "a full fit. Shuffle the rows among the chunks.",
                    FitWarning,
                    stacklevel=3,
                )
        elif weights.any():
            # A prior must weigh as much against a batch as against all rows.
            new, counts = jax.device_get(step(params, batch, weights * abs(pilot.total / weight), labels))
            # A high rate travels. In the second half, a falling one averages the noise away.
            rate = weight / (weight + 0.25 * (memory + pilot.total * size / reader.size))
            memory += weight * (done > budget / 2)
            params = jax.tree.map(functools.partial(_blend, rate), params, new)
            shares = counts / counts.sum() if shares is None else shares + rate * (counts / counts.sum() - shares)
            size = _size_for(shares, enough, least, most)
    return jax.tree.map(lambda leaf, like: jax.device_put(leaf.astype(like.dtype)), params, start), least <= most


def _blend(rate: float, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Leave what is held exactly as it is, even an index or an infinity."""
    moved = new != old.astype(new.dtype)
    return old + rate * np.subtract(new, old, where=moved, out=np.zeros_like(old)) if moved.any() else old


def _size_for(shares: np.ndarray, enough: int, size: int, most: int) -> int:
    """Return a size at which each component has `enough` rows, but for those too rare for any."""
    wanted = (enough / shares[shares * most >= enough / _GROWTH]).max(initial=0)
    while size < wanted and size * _GROWTH <= most:
        size *= _GROWTH
    return size
