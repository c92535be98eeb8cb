"""Following single entries of arrays through the operations that only move them."""

import bisect
import math

import jax
import numpy as np
from jax import lax

from jaxem.automatic.graph import MOVED, Node, known


class Entries:
    """Numbers the entries of values of the data, so that all copies of one entry share its number.

    Attributes:
        sources: the values that are not copies; `starts` has the number of each one's first entry, then the total.
    """

    def __init__(self) -> None:
        self.sources: list[Node] = []
        self.starts = [0]
        self._numbers: dict[Node, np.ndarray] = {}

    def of(self, node: Node) -> np.ndarray:
        """Return the numbers of a value's entries, in its shape."""
        if node not in self._numbers:
            places = positions(node) if node.name in MOVED else None
            if places is not None:
                pool = np.concatenate([self.of(each).ravel() for each in node.inputs[MOVED[node.name]]])
                self._numbers[node] = np.asarray(pool[places])
            elif node.name == "convert_element_type" and node.aval.dtype == node.inputs[0].aval.dtype:
                self._numbers[node] = self.of(node.inputs[0])
            else:
                self.sources.append(node)
                self.starts.append(self.starts[-1] + math.prod(node.shape))
                self._numbers[node] = np.arange(*self.starts[-2:]).reshape(node.shape)
        return self._numbers[node]

    def locate(self, entry: int) -> tuple[int, int]:
        """Return the index of the source that an entry belongs to, and its place there."""
        source = bisect.bisect_right(self.starts, entry) - 1
        return source, entry - self.starts[source]


def positions(node: Node) -> np.ndarray | None:
    """Return where a move takes each entry from, among its operands laid end to end, if that is known and in range."""
    operands = node.inputs[MOVED[node.name]]
    ends = np.cumsum([0, *(math.prod(each.shape) for each in operands)])
    numbers = [np.arange(*ends[i : i + 2], dtype=np.int32).reshape(each.shape) for i, each in enumerate(operands)]
    if node.name == "broadcast_in_dim":
        # By far the commonest move, and JAX would compile a program for each.
        sizes = dict(zip(node.params["broadcast_dimensions"], operands[0].shape, strict=True))
        return np.broadcast_to(numbers[0].reshape([sizes.get(axis, 1) for axis in range(len(node.shape))]), node.shape)
    indices = {each: known(each) for each in node.inputs if each not in operands}
    if any(value is None for value in indices.values()):
        return None
    with jax.ensure_compile_time_eval():
        if node.name == "gather":
            # Out of range, a gather fills or clamps, and its derivative may do neither.
            options = {**node.params, "mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": -1}
            found = np.asarray(node.equation.primitive.bind(*numbers, *indices.values(), **options))
        else:
            found = np.asarray(node.move(numbers, indices.get))
    return found if (found >= 0).all() else None
