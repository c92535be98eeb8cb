"""Compiler options for eager calls. Only an outermost `jit` may have any."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxem.tracing import full_precision


@functools.cache
def compiled(function: Callable[..., Any], *static: int, outermost: bool, hot: bool = False) -> Callable[..., Any]:
    """Return `function` jitted at full precision. A `hot` one runs long enough to be worth a slower compilation."""
    options: dict[str, Any] = {}
    if outermost and jax.default_backend() == "cpu":
        # XLA stops at 256-bit vectors unless it is told otherwise.
        options["xla_cpu_prefer_vector_width"] = 512
        if not hot and jax.__version_info__ < (0, 11):
            # This version's newer code generator takes twice as long to compile.
            options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(full_precision(function), static_argnums=static, compiler_options=options or None)
