"""The two products of an E-step, with the softmax or the argmax fused into them.

A table of B rows and F features, and the K values of z, are cut into tiles. A group is the values in one tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxem.hopper.pipeline import Feed, Ref, Take, launch, product, span

Halves = tuple[Array, Array]

# A team of four warps multiplies this many rows at once.
_TEAM = 64
# B and F must be multiples of these.
ROWS, DEPTH = 2 * _TEAM, 32
# The largest power of two in float16.
TOP = 2.0**15
# Those of an H100 or an H200. Each runs one program.
_PROCESSORS = 132
# The most sums of one value that fit in a team's registers.
_WIDEST = 160
_MATRIX = plgpu.Layout.WGMMA
# Its signature is another in versions of JAX that do not run these kernels.
_load: Any = plgpu.load


class Slopes(NamedTuple):
    """Scores are (table @ halves) * scales + constants, with shapes (F, K), (K,) and (K,)."""

    halves: Halves
    scales: Array
    constants: Array


def group_size(num_values: int) -> int:
    """Return the number of values in a group. K must be a multiple of it."""
    return _TEAM if num_values <= _TEAM else 2 * _TEAM


def exponentiate(table: Halves, slopes: Slopes) -> tuple[Array, Array, Array]:
    """Return each group's top score and its sum of exp(score - top), both (G, B), and those powers, (B, K)."""
    size, count = len(table[0]), len(slopes.scales)
    group = group_size(count)

    def finish(scores: Array, rows: Any, index: Array, tops: Ref, totals: Ref, powers: Ref) -> None:
        top = scores.max(1)
        power = jnp.exp(scores - _by_row(top, scores))
        tops[index, rows], totals[index, rows] = top, power.sum(1)
        powers[rows, span(index, group)] = power

    return _score(table, slopes, finish, [(count // group, size)] * 2 + [(size, count)])


def choose(table: Halves, slopes: Slopes) -> tuple[Array, Array]:
    """Return each group's top score and its first place in the group, both (G, B)."""
    size, count = len(table[0]), len(slopes.scales)
    group = group_size(count)

    def finish(scores: Array, rows: Any, index: Array, tops: Ref, places: Ref) -> None:
        top = scores.max(1)
        columns = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, scores.shape, 1), _MATRIX).astype(jnp.float32)
        tops[index, rows] = top
        places[index, rows] = -jnp.where(scores == _by_row(top, scores), -columns, -float(group)).max(1)

    return _score(table, slopes, finish, [(count // group, size)] * 2)


def _score(table: Halves, slopes: Slopes, finish: Callable[..., None], shapes: list[tuple[int, int]]) -> Any:
    """Hand each tile of scores to `finish`. A program takes some tiles of rows, and each with every group in turn."""
    (size, width), count = table[0].shape, len(slopes.scales)
    depth, group = _depth(width), group_size(count)
    tiles, groups, slices = size // ROWS, count // group, width // depth
    programs = min(_PROCESSORS, tiles)

    def tile_at(turn: Array) -> Array:
        return lax.axis_index("program") + turn * programs

    def rounds() -> Array:
        return groups * lax.div(tiles - 1 - lax.axis_index("program") + programs, programs)

    def score(team: Array, take: Take, scales: Ref, constants: Ref, *outputs: Ref) -> None:
        def multiply(*tiles: Ref) -> Array:
            return product([half.at[span(team, _TEAM)] for half in tiles[:2]], tiles[2:])

        @pl.loop(0, rounds())
        def _(turn: Array) -> None:
            total = lax.fori_loop(0, slices, lambda i, total: total + take(turn * slices + i, multiply), _zeros(group))
            index = lax.rem(turn, groups)
            scale, constant = (_by_column(ref.at[span(index, group)], total) for ref in (scales, constants))
            finish(total * scale + constant, span(2 * tile_at(lax.div(turn, groups)) + team, _TEAM), index, *outputs)

    def in_table(step: Array) -> tuple[Array, Array]:
        return tile_at(lax.div(step, groups * slices)), lax.rem(step, slices)

    def in_slopes(step: Array) -> tuple[Array, Array]:
        return lax.rem(step, slices), lax.rem(lax.div(step, slices), groups)

    feeds = [Feed(half, (ROWS, depth), in_table, 2 * depth) for half in table]
    feeds += [Feed(half, (depth, group), in_slopes, 2 * depth) for half in slopes.halves]
    outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return launch(score, feeds, slopes[1:], outputs, programs=programs, teams=2, steps=lambda: rounds() * slices)


def accumulate(table: Halves, powers: Array, factors: Array) -> tuple[Array, Array]:
    """Return the counts, (K,), and the sums of the table, (K, F), under the powers times their factors, (G, B).

    A program takes one group, one strip of the features, and a share of the rows.
    """
    (size, width), count = table[0].shape, powers.shape[1]
    group, unit = group_size(count), _depth(width)
    strips = -(-width // (_WIDEST // unit * unit))
    strip = -(-width // (strips * unit)) * unit
    groups, tiles = count // group, size // _TEAM
    shares = min(max(_PROCESSORS // (groups * strips), 1), tiles)

    def place() -> tuple[Array, Array, Array]:
        program = lax.axis_index("program")
        return lax.div(program, groups * strips), lax.rem(lax.div(program, strips), groups), lax.rem(program, strips)

    def steps() -> Array:
        return lax.div(tiles - 1 - place()[0] + shares, shares)

    def tile_at(step: Array) -> Array:
        return place()[0] + step * shares

    def add_up(team: Array, take: Take, counts: Ref, sums: Ref) -> None:
        def add(carry: tuple[Array, Array], powers: Ref, factors: Ref, *table: Ref) -> tuple[Array, Array]:
            own = _load(powers.at[:, span(team, _TEAM)].transpose((1, 0)), layout=_MATRIX, optimized=False)
            weights = own * _by_column(factors, own)
            count = weights.sum(1)
            # With a scale of its own in each tile, even a value of next to no weight stays in the range of float16.
            scale = jnp.maximum(count, 1e-25) * (1 / TOP)
            weights *= _by_row(1 / scale, weights)
            high = weights.astype(jnp.float16)
            low = (weights - high.astype(jnp.float32)).astype(jnp.float16)
            terms = product((high, low), table)
            return carry[0] + count, carry[1] + terms * _by_row(scale, terms)

        start = plgpu.layout_cast(jnp.zeros(_TEAM, jnp.float32), _MATRIX.reduce(1)), _zeros(strip)
        count, total = lax.fori_loop(0, steps(), lambda i, carry: take(i, lambda *tiles: add(carry, *tiles)), start)
        share, index, column = place()
        own = span(index * (group // _TEAM) + team, _TEAM)
        counts[share, column, own], sums[share, own, span(column, strip)] = count, total

    feeds = [
        Feed(powers, (_TEAM, group), lambda step: (tile_at(step), place()[1]), 128),
        Feed(factors.ravel(), (_TEAM,), lambda step: (place()[1] * tiles + tile_at(step),)),
        *(Feed(half, (_TEAM, strip), lambda step: (tile_at(step), place()[2]), 2 * unit) for half in table),
    ]
    outputs = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(shares, strips, count), (shares, count, strips * strip)]]
    counts, sums = launch(
        add_up, feeds, [], outputs, programs=shares * groups * strips, teams=group // _TEAM, steps=steps
    )
    return counts[:, 0].sum(0), sums[:, :, :width].sum(0)


def _depth(width: int) -> int:
    return DEPTH if width % (2 * DEPTH) else 2 * DEPTH


def _zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((_TEAM, columns), jnp.float32), _MATRIX)


def _by_row(values: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(values, like.shape, [0])


def _by_column(ref: Ref, like: Array) -> Array:
    return lax.broadcast_in_dim(_load(ref, layout=_MATRIX.reduce(0), optimized=False), like.shape, [1])
