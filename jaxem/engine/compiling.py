"""Compiling for eager calls: the options, which only an outermost `jit` may have, and several programs at once."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxem.tracing import full_precision

_met: set[int] = set()


def compiled(
    function: Callable[..., Any], *static: int, outermost: bool, hot: bool = False, level: int | None = None
) -> Any:
    """Return `function` jitted at full precision. A `hot` one runs long enough to be worth a slower compilation.

    `level` lowers LLVM's effort. Small arrays lose nothing at 1. At 0, code compiles three times as fast and runs
    three times as slowly.
    """
    level = None if jax.config.read("jax_disable_most_optimizations") else level
    return _jitted(function, static, outermost and not is_transformed(), hot, level)


def is_transformed() -> bool:
    """Tell whether a transformation is under way. Its tracers may be hidden in what a model closes over."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != get_opaque_trace_state())


@functools.cache
def _jitted(
    function: Callable[..., Any], static: tuple[int, ...], outermost: bool, hot: bool, level: int | None
) -> Any:
    options: dict[str, Any] = {}
    if outermost and jax.default_backend() == "cpu":
        # XLA stops at 256-bit vectors unless it is told otherwise.
        options["xla_cpu_prefer_vector_width"] = 512
        if not hot and jax.__version_info__ < (0, 11):
            # This version's newer code generator takes twice as long to compile.
            options["xla_cpu_use_fusion_emitters"] = False
        if level is not None:
            options |= {"xla_backend_optimization_level": level, "xla_llvm_disable_expensive_passes": True}
    return jax.jit(full_precision(function), static_argnums=static, compiler_options=options or None)


def is_new(*traits: Hashable) -> bool:
    """Guess whether a call is the first with these traits. A wrong guess must cost only time."""
    signature = hash(traits)
    known = signature in _met
    _met.add(signature)
    return not known


@contextlib.contextmanager
def in_background() -> Iterator[Callable[[jax.stages.Traced], None]]:
    """Yield a function that starts to compile a traced call into its `jit`'s cache. Leaving waits for them all.

    Tracing and lowering read settings that are local to a thread, so they stay on the caller's. An error of the
    compiler comes again when the call is made.
    """
    with contextlib.ExitStack() as waits:

        def start(traced: jax.stages.Traced) -> None:
            # An executor would refuse work once the main thread has ended.
            thread = threading.Thread(target=_compile, args=(traced.lower(),))
            thread.start()
            waits.callback(thread.join)

        yield start


def _compile(lowered: jax.stages.Lowered) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        lowered.compile()
