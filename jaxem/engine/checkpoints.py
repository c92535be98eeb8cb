"""Checkpoints of an eager fit: the whole state of its search, beside its result so far."""

import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxem import archive, trees
from jaxem.archive import FilePath
from jaxem.engine.result import Result
from jaxem.engine.search import Search

# A fit works this many times as long as it took to write the last checkpoint before it writes the next.
PATIENCE = 50


class Checkpoints:
    """The file of one fit, which is known by its `signature`: a tree of what its arguments and its first step gave."""

    def __init__(self, path: FilePath, signature: Any) -> None:
        self._path, self._due, self._offers = path, -np.inf, 0
        self._signature = [np.asarray(_bits(leaf), np.float64) for leaf in jax.tree.leaves(signature)]

    def resume(self, fresh: Search) -> tuple[Search, int]:
        """Return the stored search and its number of escapes from a saddle, or a fresh start if there is no file."""
        if not os.path.exists(self._path):
            return fresh, 0
        stored, wanted = archive.read(self._path, {}).get("search"), trees.by_path(fresh)
        shapes = {"/".join(path): (leaf.shape, str(leaf.dtype)) for path, leaf in wanted.items()}
        if stored is None or stored["shapes"] != shapes or not _matches(stored["signature"], self._signature):
            raise ValueError(
                f"checkpoint {self._path} is of another fit: its model, data, start, options or version of jaxem "
                "differ. Choose another path, and to go on from its parameters pass jaxem.load(path) as init."
            )
        return jax.tree.unflatten(jax.tree.structure(fresh), stored["leaves"]), stored["escapes"]

    def offer(self, search: Search, escapes: int, result: Callable[[], Result], *, last: bool = False) -> None:
        """Write a checkpoint if one is due."""
        # A result may take a pass over the rows, which all processes must join. Their clocks would not agree.
        due = self._offers % max(PATIENCE, 1) == 0 if jax.process_count() > 1 else time.perf_counter() >= self._due
        self._offers += 1
        if not (due or last):
            return
        first, began = self._due == -np.inf, time.perf_counter()
        value, named = result(), trees.by_path(search)
        # The first result takes a compilation, which later ones will not.
        began = time.perf_counter() if first else began
        shapes = {"/".join(path): (leaf.shape, str(leaf.dtype)) for path, leaf in named.items()}
        state = {"signature": self._signature, "shapes": shapes, "leaves": list(named.values()), "escapes": escapes}
        archive.write(self._path, value=value, search=state)
        self._due = (ended := time.perf_counter()) + PATIENCE * (ended - began)


def _bits(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def _matches(stored: list[Any], own: list[np.ndarray]) -> bool:
    """Allow for the rounding of another machine."""
    return [np.shape(leaf) for leaf in stored] == [leaf.shape for leaf in own] and all(
        np.allclose(a, b, rtol=1e-4, atol=1e-4 * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
        for a, b in zip(stored, own, strict=True)
    )
