"""From the names that the user gives the rows' groups to their numbers and their order."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem import trees
from jaxem.units import Units, depth_for


def number_groups(groups: Any, size: int, dtype: np.dtype) -> Units:
    """Number the groups in the sorted order of their names. If those are traced, there is room for one a row."""
    owners, order = name_groups(groups, size)[1], None
    xp: Any = jnp if trees.is_traced(owners) else np
    if xp is jnp:
        count, largest, ranks = size, size, jnp.argsort(jnp.argsort(owners))
    else:
        sizes, order = np.bincount(owners), gathering(owners)
        count, largest, ranks = len(sizes), int(sizes.max()), _inverse(np.argsort(owners, stable=True))
    occupied = xp.arange(count) <= owners.max()
    return Units(owners, ranks.astype(np.int32), occupied.astype(dtype), depth_for(largest), order)


def name_groups(groups: Any, size: int) -> tuple[Any, Any]:
    """Return the sorted names of the groups, and which of them each row has."""
    if trees.is_traced(groups):
        names, owners = jnp.unique(_one_a_row(jnp.asarray(groups), size), return_inverse=True, size=size)
        return names, owners.astype(np.int32)
    names, starts, numbers = runs_of_groups(groups, size)
    return names, np.repeat(numbers, np.diff(starts))


def runs_of_groups(groups: Any, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted names, where each run of rows of one name starts and the last ends, and which each run has."""
    names = _one_a_row(np.asarray(groups), size)
    if hasattr(groups, "isna"):
        missing = np.asarray(groups.isna())
    else:
        missing = (names != names) | (names.dtype == object and names == None)  # noqa: E711
    if missing.any():
        raise ValueError(f"groups must name a group for every row, but row {missing.argmax()} has none.")
    runs = _runs(names)
    distinct, numbers = np.unique(names[runs], return_inverse=True)
    return distinct, np.append(runs, size), numbers.astype(np.int32)


def end_to_end(owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the groups in the order of their first rows, and their sizes."""
    sizes = np.bincount(owners)
    firsts = np.full(len(sizes), len(owners))
    np.minimum.at(firsts, owners, np.arange(len(owners)))
    members = np.argsort(firsts)
    return members, sizes[members]


def gathering(owners: np.ndarray) -> Any:
    """Return `Units.order`."""
    if len(_runs(owners)) == owners.max() + 1:
        return None
    return np.argsort(_inverse(end_to_end(owners)[0])[owners], stable=True).astype(np.int32)


def _one_a_row(names: Any, size: int) -> Any:
    if names.shape != (size,):
        raise ValueError(f"groups must have shape {(size,)}, to match the rows of data, but has {names.shape}.")
    return names


def _inverse(permutation: np.ndarray) -> Any:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def _runs(values: Any) -> np.ndarray:
    """Return where each run of equal values starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1]))
