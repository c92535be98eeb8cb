"""A Pallas kernel in which one warpgroup copies tiles to shared memory while the others multiply them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
Take = Callable[[Array, Callable[..., Any]], Any]

_SHARED_BYTES = 224 * 1024
_MOST_STAGES = 6


class Feed(NamedTuple):
    """An array that a kernel reads a tile at a time. `place` gives a step's tile, counted in tiles along each axis.

    A tile that tensor cores read needs a `swizzle`: the bytes of the runs in which shared memory holds its rows.
    """

    array: Array
    tile: tuple[int, ...]
    place: Callable[[Array], tuple[Any, ...]]
    swizzle: int = 0


def launch(
    work: Callable[..., None],
    feeds: Sequence[Feed],
    others: Sequence[Array],
    outputs: Any,
    *,
    programs: int,
    teams: int,
    steps: Callable[[], Array | int],
) -> Any:
    """Run `work(team, take, *others, *outputs)` in each team of each program, and return the outputs.

    Every team must call `take(step, use)` for each of the `steps()` in turn. It returns `use` of that step's tiles.
    """
    stages = min(_SHARED_BYTES // sum(math.prod(feed.tile) * feed.array.dtype.itemsize for feed in feeds), _MOST_STAGES)

    # Indices on the card have 32 bits, whatever the user has set.
    @jax.enable_x64(False)
    def body(*refs: Ref) -> None:
        *arrays, buffers, filled, emptied = refs
        team = lax.axis_index("team")

        def take(step: Array, use: Callable[..., Any]) -> Any:
            slot = lax.rem(step, stages)
            plgpu.barrier_wait(filled.at[slot])
            result = use(*(buffer.at[slot] for buffer in buffers))
            # The reads must be ordered before the copy that overwrites the slot.
            plgpu.commit_smem()
            plgpu.barrier_arrive(emptied.at[slot])
            return result

        @pl.when(team < teams)
        def _() -> None:
            if teams > 1:
                plgpu.set_max_registers(232, action="increase")
            work(team, take, *arrays[len(feeds) :])

        @pl.when(team == teams)
        def _() -> None:
            if teams > 1:
                plgpu.set_max_registers(40, action="decrease")
            count = steps()

            @pl.loop(0, count + stages)
            def _(step: Array) -> None:
                slot = lax.rem(step, stages)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(emptied.at[slot]))

                @pl.when(step < count)
                def _() -> None:
                    for feed, array, buffer in zip(feeds, arrays, buffers, strict=False):
                        window = tuple(map(span, feed.place(step), feed.tile))
                        plgpu.copy_gmem_to_smem(array.at[window], buffer.at[slot], filled.at[slot])

    scratch: list[Any] = [
        [_buffer(feed, stages) for feed in feeds],
        plgpu.Barrier(num_arrivals=len(feeds), num_barriers=stages),
        plgpu.Barrier(num_arrivals=teams, num_barriers=stages),
    ]
    kernel = plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=scratch,
        grid=(programs,),
        grid_names=("program",),
        num_threads=teams + 1,
        thread_name="team",
        kernel_name=work.__name__,
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )
    return kernel(*(feed.array for feed in feeds), *others)


def span(index: Array | int, size: int) -> Any:
    """Return the slice of the `index`-th run of `size` entries."""
    return pl.ds(index * size, size)


def product(left: Sequence[Any], right: Sequence[Ref]) -> Array:
    """Multiply two tiles that each come as a high and a low half.

    Tensor cores truncate as they add. So the small terms go first, and a caller keeps longer sums by itself.
    """

    def multiply(total: Ref) -> Array:
        for i, j in (1, 0), (0, 1), (0, 0):
            plgpu.wgmma(total, left[i], right[j])
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((left[0].shape[0], right[0].shape[1]), jnp.float32))


def _buffer(feed: Feed, stages: int) -> Any:
    tiling = plgpu.TilingTransform((8, feed.swizzle // feed.array.dtype.itemsize))
    transforms = (tiling, plgpu.SwizzleTransform(feed.swizzle)) if feed.swizzle else ()
    return plgpu.SMEM((stages, *feed.tile), feed.array.dtype, transforms=transforms)
