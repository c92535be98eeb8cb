"""One of two processes that each hold half of the rows: `python -m tests.devices.one_of_two PORT RANK FILE CASE`."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxem
from tests.helpers import blobs

MODEL = jaxem.models.gaussian_mixture(2, "diag")
X, Z = blobs(np.random.default_rng(0), 6000, gap=4)
X, LABELS = X.astype(np.float32), np.where(np.arange(6000) % 100 == 0, Z, -1).astype(np.int32)
CHAIN = jaxem.models.hmm(jaxem.families.Gaussian("diag"), 2)
CASES = {
    "rows": (MODEL, {"data": X, "labels": LABELS}),
    "groups": (MODEL, {"data": X, "groups": np.arange(6000, dtype=np.int32) // 7}),
    "sequences": (CHAIN, {"data": X.reshape(60, 100, 2)}),
    "one sequence": (CHAIN, {"data": X, "labels": LABELS}),
    "stream": (MODEL, {}),
}


def fit(case, place=lambda array: array):
    """Take more steps than the eager loop takes at once."""
    model, arrays = CASES[case]
    streamed = {"data": jaxem.Stream(np.split(X, 3).__getitem__, 3), "devices": jax.devices()}
    result = jaxem.fit(model, **jax.tree.map(place, arrays) or streamed, tol=0, max_steps=300)
    return {"log_likelihood": result.log_likelihood, **result.params}


def main(port, rank, path, case):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    np.savez(
        path, **fit(case, lambda array: jax.make_array_from_process_local_data(sharding, np.split(array, 2)[rank]))
    )
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
