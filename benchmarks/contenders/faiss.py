"""faiss, made to use every row: by default it trains on a sample."""

import faiss

from benchmarks.tasks import Params, Run, Task


def kmeans(task: Task) -> Run:
    data, start = task.data(), task.start()["means"]
    trainer = faiss.Kmeans(
        task.d,
        task.k,
        niter=task.steps,
        min_points_per_centroid=1,
        max_points_per_centroid=task.n,
        check_input_data_for_NaNs=False,
    )

    def run() -> Params:
        trainer.train(data, init_centroids=start)
        if len(trainer.obj) != task.steps:
            raise RuntimeError(f"it converged after only {len(trainer.obj)} steps")
        return {"means": trainer.centroids}

    return run
