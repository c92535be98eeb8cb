"""Drawing data from a model."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem import trees
from jaxem.arrays import arithmetic_dtype, as_array, converted
from jaxem.engine import arguments, checks
from jaxem.engine.compiling import compiled
from jaxem.engine.inference import check_constraints
from jaxem.engine.shapes import flat_as_given, take_params
from jaxem.form import Params
from jaxem.latents.discrete import Enumerated
from jaxem.latents.latent import Sequential
from jaxem.model import Model, accepts, call_hook
from jaxem.rows import outcomes, with_outcomes
from jaxem.trees import PyTree

# The numbers in a block's widest array: few enough for a CPU's cache, and the most on any device.
_CACHED, _MOST = 1 << 19, 1 << 24
# A number of rows that no other axis is likely to share.
_MARKED = 10007


def sample(
    model: Model, params: Params, key: Array | int, n: int | None = None, *, given: Any = None
) -> tuple[PyTree, Array]:
    """Draw `n` rows and return `(x, z)`. `given` holds one row of covariates for each draw, and implies `n`.

    A sequence model draws one sequence of `n` steps.
    """
    arguments.require_model(model)
    chained = isinstance(model.latent, Sequential)
    if model.sample is None and not chained:
        raise ValueError("model cannot be sampled: give it a sample hook, from (params, key) to one (x, z).")
    if given is not None:
        if model.sample is not None and not chained and not accepts(model.sample, "given"):
            raise ValueError("given has no meaning here: this model's sample hook takes no covariates.")
        given = jax.tree.map(lambda leaf: as_array(leaf, "given"), given, is_leaf=trees.is_numbers)
        shapes = [leaf.shape for leaf in jax.tree.leaves(given)]
        if not shapes:
            raise ValueError("given holds no array. Leave it out, or pass one row of covariates for each draw.")
        n = shapes[0][0] if n is None and shapes[0] else n
        if any(shape[:1] != (n,) for shape in shapes):
            raise ValueError(f"given must have one row for each of the n={n} draws, but has shapes {shapes}.")
    arguments.require_count("n", n, least=0, most=2**31 - 1)
    as_given, params = params, take_params(model, params)
    if model.init is not None:
        # As in a fit, a model with a start of its own has no integer parameters.
        dtype = arithmetic_dtype(jax.tree.leaves(params))
        params = jax.tree.map(lambda leaf: converted(leaf, dtype), params)
    check_constraints(model, params)
    key = arguments.as_key(key)
    # JAX may read a NumPy array in place after this call has returned, when the user is free to change it.
    params, given = jax.tree.map(lambda leaf: leaf if isinstance(leaf, Array) else leaf.copy(), (params, given))
    (x, z), overruns = compiled(_probed_sample, 0, 3, outermost=True, hot=True)(model, params, key, n, given)
    checks.check_overruns(model, overruns)
    return flat_as_given(model, as_given, x), z


def _probed_sample(
    model: Model, params: Params, key: Array, n: int, given: PyTree
) -> tuple[tuple[PyTree, Array], dict[str, Array]]:
    """Where no shapes are declared, try `log_joint` on the first draw, as a fit does on a row of its data."""
    try:
        drawn = _sample(model, params, key, n, given)
    except KeyError as error:
        raise ValueError(f"params or given lacks {error}, which the model looks up.") from error
    if not n or (model.form and model.form.shapes) or not isinstance(model.latent, Enumerated):
        return drawn, {}
    row = jax.tree.map(lambda leaf: leaf[0], drawn[0])
    if lags := getattr(model.latent, "lags", 0):
        row = with_outcomes(row, jax.tree.map(lambda leaf: leaf[None].repeat(lags + 1, 0), outcomes(row)))
    return drawn, checks.overruns(lambda params, z: model.log_joint(params, row, z), params, model.latent.num_values)


def _sample(model: Model, params: Params, key: Array, n: int, given: PyTree) -> tuple[PyTree, Array]:
    hook: Any = model.sample
    key = arguments.typed_key(key)

    def emit(key: Array, z: Array, given: PyTree, past: PyTree) -> PyTree:
        return call_hook(hook, params, key, z, given=given, past=past)

    @jax.vmap
    def draw(row: Array) -> tuple[PyTree, Array]:
        covariates = jax.tree.map(lambda leaf: leaf[row] if n else jnp.zeros(leaf.shape[1:], leaf.dtype), given)
        return call_hook(hook, params, jax.random.fold_in(key, row), given=covariates)

    if isinstance(model.latent, Sequential):
        return model.latent.simulate(params, jax.random.split(key, n), given, hook and emit)
    size = _block_size(draw, params)
    if n <= size:
        return draw(jnp.arange(n))
    blocks = lax.map(lambda first: draw(first + jnp.arange(size)), jnp.arange(0, n, size))
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:n], blocks)


def _block_size(draw: Callable[[Array], PyTree], params: Params) -> int:
    """Return how many rows to draw at once. Each block repeats the work on the parameters, so it must outweigh that."""
    steps = jax.make_jaxpr(draw)(jax.ShapeDtypeStruct((_MARKED,), jnp.int32)).eqns
    shapes = (getattr(var.aval, "shape", ()) for step in steps for var in step.outvars)
    width = max(math.prod(shape) // _MARKED for shape in shapes if _MARKED in shape)
    wanted = _CACHED + 16 * sum(leaf.size for leaf in jax.tree.leaves(params))
    size = min(wanted, _MOST) // max(width, 16) if jax.default_backend() == "cpu" else _MOST // width
    # The generator's loops are vectorized well only on a round number of rows.
    return 1 << max(size, 1).bit_length() - 1
