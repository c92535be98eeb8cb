"""A linear Gaussian chain as one dense normal vector, in float64: the states of all steps, then the outcomes."""

import numpy as np
from scipy import linalg, stats


def random_system(rng, k, d, p=0):
    def covariance(n):
        root = rng.normal(size=(n, n)) / np.sqrt(n)
        return 0.5 * root @ root.T + 0.3 * np.eye(n)

    params = {
        "initial_mean": rng.normal(size=k),
        "initial_covariance": covariance(k),
        "dynamics": 0.9 * np.linalg.qr(rng.normal(size=(k, k)))[0],
        "dynamics_bias": rng.normal(size=k),
        "dynamics_covariance": covariance(k),
        "emission": rng.normal(size=(d, k)),
        "emission_bias": rng.normal(size=d),
        "emission_covariance": covariance(d),
    }
    if p:
        params |= {"dynamics_inputs": rng.normal(size=(k, p)), "emission_inputs": rng.normal(size=(d, p))}
    return params


def slopes(params, name):
    """Those on the state, the inputs and a one."""
    matrix = params[name]
    inputs = params.get(f"{name}_inputs", np.zeros((len(matrix), 0)))
    return np.c_[matrix, inputs, params.get(f"{name}_bias", np.zeros(len(matrix)))].astype(float)


def simulate(rng, params, length):
    """Return the outcomes, or a dict with inputs."""
    dynamics, emission = slopes(params, "dynamics"), slopes(params, "emission")
    x = rng.normal(size=(length, dynamics.shape[1] - len(dynamics) - 1))
    shocks, noises = (
        rng.multivariate_normal(np.zeros(len(params[name])), params[name], length)
        for name in ("dynamics_covariance", "emission_covariance")
    )
    z = [rng.multivariate_normal(params["initial_mean"], params["initial_covariance"])]
    for t in range(1, length):
        z.append(dynamics @ np.r_[z[-1], x[t], 1] + shocks[t])
    y = (np.c_[z, x, np.ones(length)] @ emission.T + noises).astype(np.float32)
    return {"x": x.astype(np.float32), "y": y} if x.size else y


class Dense:
    """The posterior of one sequence. `z[t]` and `y[t]` index its `mean` and its `covariance`."""

    def __init__(self, params, data):
        y, x = (data["y"], data["x"]) if isinstance(data, dict) else (data, np.zeros((len(data), 0)))
        (length, d), k = y.shape, len(params["dynamics"])
        dynamics, emission, steps = slopes(params, "dynamics"), slopes(params, "emission"), np.eye(length)
        self.known = np.c_[x, np.ones(length)]
        drives = np.r_[[params["initial_mean"]], self.known[1:] @ dynamics[:, k:].T]
        response = np.linalg.inv(np.eye(length * k) - np.kron(np.eye(length, k=-1), dynamics[:, :k]))
        response = np.r_[response, np.kron(steps, emission[:, :k]) @ response]
        shocks = linalg.block_diag(params["initial_covariance"], *[params["dynamics_covariance"]] * (length - 1))
        mean, covariance = response @ drives.ravel(), response @ shocks @ response.T
        mean[length * k :] += (self.known @ emission[:, k:].T).ravel()
        covariance[length * k :, length * k :] += np.kron(steps, params["emission_covariance"])

        self.z, self.y = np.arange(length * k).reshape(-1, k), length * k + np.arange(length * d).reshape(-1, d)
        self.observed, seen, values = ~np.isnan(y).all(1), self.y[~np.isnan(y)], y[~np.isnan(y)]
        root = np.linalg.cholesky(covariance[np.ix_(seen, seen)])
        white, reach = (linalg.solve_triangular(root, b, lower=True) for b in (values - mean[seen], covariance[seen]))
        self.log_likelihood = stats.norm.logpdf(white).sum() - np.log(np.diag(root)).sum()
        self.mean, self.covariance = mean + white @ reach, covariance - reach.T @ reach

    def between(self, left, right):
        return self.covariance[left[:, :, None], right[:, None]]

    def products(self, name):
        """Return the summed second moments of a regression's state, inputs, one, and target."""
        if name == "initial":
            states, known, targets = self.z[:1, :0], self.known[:1, -1:], self.z[:1]
        elif name == "dynamics":
            states, known, targets = self.z[:-1], self.known[1:], self.z[1:]
        else:
            states, known, targets = (each[self.observed] for each in (self.z, self.known, self.y))
        means, random = np.c_[self.mean[states], known, self.mean[targets]], np.c_[states, targets]
        total = means.T @ means
        places = np.delete(np.arange(len(total)), np.s_[states.shape[1] : states.shape[1] + known.shape[1]])
        total[np.ix_(places, places)] += self.between(random, random).sum(0)
        return total


def dense_step(params, sequences, weights=None, fixed=()):
    """Return the parameters after one step of EM, from the normal equations."""
    posteriors, new = [Dense(params, each) for each in sequences], {}
    for name in ("initial", "dynamics", "emission"):
        weighed = zip(np.ones(len(sequences)) if weights is None else weights, posteriors, strict=True)
        total = sum(weight * posterior.products(name) for weight, posterior in weighed)
        keys = ["initial_mean"] if name == "initial" else [name, f"{name}_inputs", f"{name}_bias"]
        parts = {key: np.reshape(params[key], (len(params[key]), -1)) for key in keys if key in params}
        owners, matrix = (
            np.repeat(list(parts), [part.shape[1] for part in parts.values()]),
            np.hstack([*parts.values()]),
        )
        free, n = np.flatnonzero(~np.isin(owners, fixed)), len(owners)
        gradient = (total[n:, :n] - matrix @ total[:n, :n])[:, free]
        matrix[:, free] += np.linalg.solve(total[np.ix_(free, free)], gradient.T).T
        residual = np.c_[-matrix, np.eye(len(matrix))]
        new |= {key: matrix[:, owners == key].reshape(np.shape(params[key])) for key in parts}
        new[f"{name}_covariance"] = residual @ total @ residual.T / total[n - 1, n - 1]
    return new | {name: params[name] for name in fixed}
