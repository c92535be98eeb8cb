"""One of two processes that each hold half of the rows: `python -m tests.devices.one_of_two PORT RANK FILE`."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxem
from tests.helpers import blobs

MODEL = jaxem.models.gaussian_mixture(2, "diag")
X, Z = blobs(np.random.default_rng(0), 6000, gap=4)
X, LABELS = X.astype(np.float32), np.where(np.arange(6000) % 100 == 0, Z, -1).astype(np.int32)


def main(port, rank, path):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    x, labels = (jax.make_array_from_process_local_data(sharding, np.split(each, 2)[rank]) for each in (X, LABELS))
    result = jaxem.fit(MODEL, x, labels=labels, tol=0, max_steps=3)
    np.savez(path, log_likelihood=result.log_likelihood, **result.params)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
