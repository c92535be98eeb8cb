"""The user's data as rows on the devices, and what it takes to answer in the shape that it came in."""

from typing import Any, NamedTuple

from jaxem.arrays import as_labels
from jaxem.model import Model
from jaxem.padding import Padding
from jaxem.rows import Rows
from jaxem.sequences import Packing


class Placement(NamedTuple):
    """Where the rows went.

    Attributes:
        packing: for sequences, their places in the lanes.
        padding: for independent rows that were rounded up, how many are the user's.
        flat: whether the data was one array with a scalar for each row, which a model may read as one column.
    """

    rows: Rows
    packing: Packing | None = None
    padding: Padding | None = None
    flat: bool = False


def checked_labels(model: Model, labels: Any, size: int) -> Any:
    """Return one label a row, if there are any. Those of a chain name its states, and not the parts of these."""
    if labels is None:
        return None
    return as_labels(labels, size, getattr(model.latent, "num_states", model.latent.num_values))
