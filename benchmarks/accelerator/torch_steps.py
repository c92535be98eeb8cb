"""EM steps in PyTorch, written for speed: large blocks, matrix products in true float32, and no host round trips."""

import math

import torch
from torch import Tensor

Params = dict[str, Tensor]

# The most numbers in a block's largest table.
_BLOCK = 1 << 27


def gaussian(params: Params, x: Tensor) -> Params:
    """A mixture with spherical or diagonal covariances."""
    natural, sums = _natural(params), 0
    natural[:, 0] += params["weights"].log()
    for block in x.split(_BLOCK // max(natural.shape)):
        features = _features(block, params)
        sums = sums + torch.softmax(features @ natural.T, 1).T @ features
    return {"weights": sums[:, 0] / len(x), **_normals(sums, params)}


def full_gaussian(params: Params, x: Tensor) -> Params:
    """A mixture with full covariances. The features are the upper triangle of (1, x)(1, x)ᵀ."""
    means, size = params["means"], x.shape[1]
    roots = torch.linalg.cholesky_ex(params["covariances"]).L
    affine = torch.cat([-means[..., None], torch.eye(size, device=x.device).expand_as(roots)], 2)
    lifted = torch.linalg.solve_triangular(roots, affine, upper=False)
    rows, columns = torch.triu_indices(size + 1, size + 1, device=x.device)
    natural = (lifted.mT @ lifted)[:, rows, columns] * torch.where(rows == columns, -0.5, -1.0)
    natural[:, 0] += params["weights"].log() - roots.diagonal(dim1=1, dim2=2).log().sum(1)
    sums = 0
    for block in x.split(_BLOCK // max(natural.shape)):
        padded = torch.nn.functional.pad(block, (1, 0), value=1.0).T.contiguous()
        features = padded[rows] * padded[columns]
        sums = sums + torch.softmax(natural @ features, 0) @ features.T
    moments = x.new_empty(len(means), size + 1, size + 1)
    moments[:, rows, columns] = moments[:, columns, rows] = sums / sums[:, :1]
    means = moments[:, 0, 1:]
    covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None]
    return {"weights": sums[:, 0] / len(x), "means": means, "covariances": covariances}


def kmeans(params: Params, x: Tensor) -> Params:
    """Lloyd's step."""
    means = params["means"]
    norms, sums, counts = (means**2).sum(1), torch.zeros_like(means), x.new_zeros(len(means))
    for block in x.split(_BLOCK // len(means)):
        nearest = torch.addmm(norms, block, means.T, alpha=-2).argmin(1)
        sums.index_add_(0, nearest, block)
        counts.index_add_(0, nearest, block.new_ones(len(block)))
    return {"means": torch.where(counts[:, None] > 0, sums / counts[:, None], means)}


def hmm(params: Params, x: Tensor) -> Params:
    """Baum-Welch on a batch (B, T, D). A single sequence is cut into chunks that run side by side."""
    initial, transitions = params["initial"], params["transitions"]
    single = len(x) == 1
    if single:
        x = x.reshape(-1, math.gcd(x.shape[1], 128), x.shape[2])
    features = _features(x.transpose(0, 1), params)
    emissions = torch.softmax(features @ _natural(params).T, 2)
    predicted, future = initial.expand_as(emissions[0]), torch.ones_like(emissions[0])
    if single:
        predicted, future = _boundaries(initial, transitions, emissions)

    filtered, after = torch.empty_like(emissions), torch.empty_like(emissions)
    predictions = torch.empty_like(emissions)
    for t, emission in enumerate(emissions):
        predictions[t], filtered[t] = predicted, _normalized(predicted * emission)
        predicted = filtered[t] @ transitions
    for t in reversed(range(len(emissions))):
        after[t] = _normalized(emissions[t] * future)
        future = after[t] @ transitions.T
    after /= (predictions * after).sum(2, keepdim=True)
    marginals = predictions * after

    pairs = filtered[:-1].flatten(0, 1).T @ after[1:].flatten(0, 1)
    if single:
        pairs += filtered[-1, :-1].T @ after[0, 1:]
    chain = {"initial": marginals[0, : 1 if single else None].mean(0), "transitions": _normalized(pairs * transitions)}
    return chain | _normals(marginals.flatten(0, 1).T @ features.flatten(0, 1), params)


def _boundaries(initial: Tensor, transitions: Tensor, emissions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the prediction that enters each chunk and the message that leaves it, by a parallel scan."""
    operators = torch.diag_embed(emissions[0])
    for emission in emissions[1:]:
        operators = _rescaled((operators @ transitions) * emission[:, None])
    ahead, behind = operators @ transitions, transitions @ operators
    for shift in (1 << level for level in range((len(operators) - 1).bit_length())):
        ahead = torch.cat([ahead[:shift], _rescaled(ahead[:-shift] @ ahead[shift:])])
        behind = torch.cat([_rescaled(behind[:-shift] @ behind[shift:]), behind[-shift:]])
    predicted = torch.cat([initial[None], _normalized(initial @ ahead[:-1])])
    return predicted, torch.cat([behind[1:].sum(2), torch.ones_like(initial)[None]])


def _features(x: Tensor, params: Params) -> Tensor:
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True) ** 2 if params["covariances"].ndim == 1 else x * x
    return torch.cat([torch.ones_like(x[..., :1]), x, squares], -1)


def _natural(params: Params) -> Tensor:
    means = params["means"]
    precisions = 1 / params["covariances"].reshape(len(means), -1)
    constants = 0.5 * (precisions.log() - precisions * means**2).sum(1, keepdim=True)
    return torch.cat([constants, precisions * means, -0.5 * precisions], 1)


def _normals(sums: Tensor, params: Params) -> Params:
    size = params["means"].shape[1]
    means, squares = (sums[:, 1:] / sums[:, :1]).tensor_split([size], 1)
    if params["covariances"].ndim == 1:
        return {"means": means, "covariances": (squares[:, 0] - (means**2).sum(1)) / size}
    return {"means": means, "covariances": squares - means**2}


def _normalized(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True)


def _rescaled(matrices: Tensor) -> Tensor:
    return matrices / matrices.amax((1, 2), keepdim=True)
