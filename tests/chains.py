"""Hidden Markov chains by enumeration and by the textbook recursion, in float64."""

import itertools

import numpy as np
from scipy import special, stats


def log_of(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, np.float64))


def sticky(rng, length, stay=0.95):
    return np.cumsum(rng.random(length) > stay) % 2


def normal_emissions(params, x):
    """Log densities (T, K) of diagonal normals, with NaN entries left out."""
    x, means = np.asarray(x, np.float64).reshape(len(x), 1, -1), np.asarray(params["means"], np.float64)
    return np.nansum(stats.norm.logpdf(x, means, np.sqrt(np.asarray(params["covariances"], np.float64))), axis=2)


def path_scores(initial, moves, emissions, paths):
    """log p(x, path) for paths (..., T). `moves` is (K, K), or (T, K, K) with the step entered first."""
    steps = np.arange(len(emissions))
    moves = np.broadcast_to(moves, (len(steps), len(initial), len(initial)))
    links = moves[steps[1:], paths[..., :-1], paths[..., 1:]].sum(-1)
    return initial[paths[..., 0]] + links + emissions[steps, paths].sum(-1)


def enumerated(initial, moves, emissions):
    """The log-likelihood, the marginals, the pairs, and the score of the best path, from every path."""
    length, size = emissions.shape
    paths = np.array(list(itertools.product(range(size), repeat=length)))
    scores = path_scores(initial, moves, emissions, paths)
    shares, marks = special.softmax(scores), np.eye(size)[paths]
    pairs = np.einsum("p,pti,ptj->tij", shares, marks[:, :-1], marks[:, 1:])
    return special.logsumexp(scores), np.tensordot(shares, marks, 1), pairs, scores.max()


def recursion(initial, moves, emissions):
    """The same, one step at a time."""
    moves = np.broadcast_to(moves, (len(emissions), len(initial), len(initial)))
    forward, backward, best = [initial + emissions[0]], [np.zeros(len(initial))], initial + emissions[0]
    for move, emission in zip(moves[1:], emissions[1:], strict=True):
        forward.append(np.logaddexp.reduce(forward[-1][:, None] + move) + emission)
        best = (best[:, None] + move).max(0) + emission
    for move, emission in zip(moves[:0:-1], emissions[:0:-1], strict=True):
        backward.append(np.logaddexp.reduce(move + emission + backward[-1], axis=1))
    forward, backward, total = np.array(forward), np.array(backward[::-1]), special.logsumexp(forward[-1])
    pairs = np.exp(forward[:-1, :, None] + moves[1:] + (emissions + backward)[1:, None] - total)
    return total, np.exp(forward + backward - total), pairs, best.max()


def potentials(params, x):
    return log_of(params["initial"]), log_of(params["transitions"]), normal_emissions(params, x)
