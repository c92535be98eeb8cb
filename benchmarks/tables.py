"""Every benchmark, with its target and its aim."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from benchmarks import chains, factors, items, measures, scale
from benchmarks.report import Finding, Goal
from benchmarks.state_space import StateSpaceTask
from benchmarks.tasks import NUM_CATEGORIES, UPDATES, Task
from benchmarks.workers import Contender


class Row(NamedTuple):
    name: str
    measure: Callable[[Task, int], Finding]
    task: Task
    goal: Goal


_POMEGRANATE = Contender("pomegranate", "pomegranate.mixture")
_GAUSSIAN_PEERS = [
    Contender("scikit-learn", "scikit.gaussian"),
    _POMEGRANATE,
    Contender("gmmx", "gmmx.gaussian", compiles=True),
]
_KMEANS_PEERS = [
    Contender("scikit-learn", "scikit.lloyd"),
    Contender("scikit-learn (Elkan)", "scikit.elkan"),
    Contender("faiss", "faiss.kmeans"),
]

_gaussian = partial(measures.per_step, "textbook", _GAUSSIAN_PEERS)
_kmeans = partial(measures.per_step, "textbook", _KMEANS_PEERS)
_family = partial(measures.per_step, "textbook", [_POMEGRANATE])
_general = partial(measures.per_step, "adam", [Contender("plain JAX", "plain.adam", compiles=True)])
_automatic = partial(measures.per_step, "automatic_adam", [Contender("plain JAX", "plain.adam", compiles=True)])
_overhead = partial(measures.overhead, "automatic", "textbook")
_chain_overhead = partial(measures.overhead, "automatic_chain", "own_hmm.textbook")
_batched = partial(measures.per_step, "batched", [Contender("scikit-learn", "scikit.gaussian_loop")])

_GAUSSIANS = [
    (Task("full", 1_000_000, 2, 8), Goal(25, 60)),
    (Task("full", 200_000, 16, 16), Goal(12, 30)),
    (Task("full", 50_000, 64, 32), Goal(3.5, 8)),
    (Task("diag", 200_000, 64, 256), Goal(3.5, 6)),
]
_KMEANS = [
    Task("kmeans", 1_000_000, 8, 16),
    Task("kmeans", 200_000, 64, 256),
    Task("kmeans", 100_000, 128, 1024),
]
_CHAINS = [
    (chains.ChainTask("hmm", 500_000, 2, 4, batch=1), Goal(3, 8)),
    (chains.ChainTask("hmm", 200, 8, 16, batch=1000), Goal(8, 20)),
    (chains.ChainTask("hmm", 1000, 16, 64, batch=64), Goal(8, 20)),
]
_state_space = partial(
    measures.per_step, "own_ssm.textbook", [Contender("dynamax", "dynamax_ssm.textbook", compiles=True)]
)
_CHAIN_PEERS = [Contender("hmmlearn", "hmmlearn.textbook"), Contender("dynamax", "dynamax_hmm.textbook", compiles=True)]
_AUTOMATIC = [Task(family, 200_000, 16, 16) for family in ("diag", "full", "poisson")]
_NEAR_BUILT_IN = Goal(2, 1.2, lower=True)
_LARGE = Task("full", 10_000_000, 16, 64, steps=2)
_SMALL = Task("full", 500, 2, 3)
_LAYER = Task("full", 100_000, 8, 8, separation=7)
_QUICK_START = Goal(aim=2, unit=" s", lower=True)
_LITTLE_MEMORY = Goal(300, unit=" MB", lower=True)
_FOUR_GIGABYTES = Task("full", 62_500_000, 16, 16, steps=5)
_GROWING = [
    *(
        ("ours.textbook", Task(family, 200_000, 8, 8))
        for family in ("full", "diag", "kmeans", "poisson", "categorical")
    ),
    ("ours.automatic", Task("norm", 200_000, 8, 8)),
    ("ours.adam", Task("cauchy", 50_000, 8, 8, steps=5)),
    ("own_hmm.textbook", chains.ChainTask("hmm", 100_000, 2, 4, batch=1)),
    ("own_ssm.textbook", StateSpaceTask("ssm", 20_000, 8, 4, batch=1)),
    ("own_factors.fit", Task("factors", 50_000, 50, 5)),
    ("own_items.fit", Task("items", 10_000, 20, 1)),
]

TABLES = {
    "Gaussian mixtures: time per step": [
        Row(f"gaussian-{task.family}-{task.d}", _gaussian, task, goal) for task, goal in _GAUSSIANS
    ],
    "Gaussian mixtures on clusters 1e4 deviations apart: time per step": [
        Row(f"careful-{task.family}-{task.d}", _gaussian, replace(task, separation=1e4), Goal(1.5, 3))
        for task, _ in _GAUSSIANS
    ],
    "k-means: time per step": [Row(f"kmeans-{task.d}", _kmeans, task, Goal(1, 2)) for task in _KMEANS],
    f"Other families (categorical: {NUM_CATEGORIES} categories): time per step": [
        Row(f"family-{family}", _family, Task(family, 200_000, 16, 16), Goal(10))
        for family in ("poisson", "bernoulli", "categorical")
    ],
    "State space models: time per step": [
        Row("state-space-4", _state_space, StateSpaceTask("state space", 20_000, 8, 4, batch=1), Goal(3, 10)),
        Row("state-space-8", _state_space, StateSpaceTask("state space", 200, 16, 8, batch=100), Goal(1, 2)),
    ],
    "Hidden Markov models: time per step": [
        Row(f"hmm-{task.k}", partial(measures.per_step, "own_hmm.textbook", _CHAIN_PEERS), task, goal)
        for task, goal in _CHAINS
    ],
    "Hidden Markov models: time for the most probable path, and for the smoothed posterior": [
        Row(f"{name}-{task.k}", partial(chains.query, name), task, Goal(1))
        for name in ("decode", "smooth")
        for task, _ in _CHAINS
    ],
    f"User-written mixtures on the general path: time per step of {UPDATES} Adam updates": [
        Row(f"general-{family}", _general, Task(family, 100_000, 8, 8, steps=10), Goal(2))
        for family in ("norm", "cauchy")
    ],
    "User-written models on the fast path: time per step over the built-in's": [
        *(Row(f"automatic-{task.family}", _overhead, task, _NEAR_BUILT_IN) for task in _AUTOMATIC),
        Row("automatic-hmm", _chain_overhead, chains.ChainTask("hmm", 200, 16, 16, batch=1000), _NEAR_BUILT_IN),
    ],
    f"User-written mixtures on the fast path: time per step of {UPDATES} Adam updates": [
        Row(f"adam-{task.family}", _automatic, replace(task, steps=10), Goal(40)) for task in _AUTOMATIC
    ],
    "Default fits, the start included: time per fit": [
        *(
            Row(f"default-kmeans-{task.d}", measures.whole_kmeans, replace(task, separation=10), Goal(1.5))
            for task in _KMEANS
        ),
        Row("default-gaussian", measures.whole_gaussian, Task("full", 200_000, 2, 3, separation=2.5), Goal(20)),
    ],
    "Factor analysis, default fits with the start included: time per fit": [
        Row("factor-analysis", factors.whole_fit, Task("factors", 100_000, 100, 10), Goal(5)),
    ],
    "A user-written 2PL item response model, default fits: time per fit": [
        Row("item-response", items.whole_fit, Task("items", 100_000, 50, 1), Goal(3)),
    ],
    "A loss of the fit and its gradient with respect to the data: time per call": [
        Row("gradient-overhead", measures.gradient_overhead, _LAYER, Goal(3, lower=True)),
        Row("gradient-backprop", measures.backpropagation, _LAYER, Goal()),
    ],
    "Many small fits under vmap: time per step of all": [
        Row("vmap", _batched, replace(_SMALL, batch=1000), Goal(20)),
    ],
    "Peak resident memory beyond the data, which is a JAX or a NumPy array": [
        Row("memory-jax", partial(measures.memory, "textbook"), _LARGE, _LITTLE_MEMORY),
        Row("memory-numpy", partial(measures.memory, "from_numpy"), _LARGE, _LITTLE_MEMORY),
    ],
    "Streams, two CPU devices and online EM": [
        Row("stream-rate", scale.stream_rate, _FOUR_GIGABYTES, Goal(0.7)),
        Row("stream-memory", scale.stream_memory, _FOUR_GIGABYTES, Goal(1000, unit=" MB", lower=True)),
        Row("two-devices", scale.two_devices, Task("full", 1_000_000, 2, 8), Goal(1.5)),
        Row("online", scale.online, Task("full", 10_000_000, 8, 8), Goal(10, unit=" millinats", lower=True)),
    ],
    "Ten times the rows: time per fit": [
        Row(f"growth-{task.family}", partial(scale.growth, entry), task, Goal(12, lower=True))
        for entry, task in _GROWING
    ],
    "The first call of a process": [
        Row("first-built-in", partial(measures.first_call, "default"), _SMALL, _QUICK_START),
        Row(
            "first-user",
            partial(measures.first_call, "from_start"),
            replace(_SMALL, family="norm"),
            _QUICK_START,
        ),
    ],
}
