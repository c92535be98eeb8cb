"""The user's data as rows on the devices, and what it takes to answer in the shape that it came in."""

from typing import NamedTuple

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
