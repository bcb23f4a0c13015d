"""What a user would write where no library has the metric, or its weights, groups or device."""

import math

import numpy as np
import torch


class Columns:
    """Statistics along the first axis, in NumPy, CuPy or torch."""

    def __init__(self, y, p, weight=None):
        self.y, self.p, self.weight = y, p, weight
        self.xp = torch if isinstance(y, torch.Tensor) else np  # NumPy's functions defer to CuPy

    @property
    def e(self):
        return self.p - self.y

    def mean(self, x):
        if self.weight is None:
            return x.mean(0, dtype=self.y.dtype)
        values = x.to(self.weight.dtype) if self.xp is torch else x
        return self.weight @ values / self.weight.sum()

    @property
    def count(self):
        return len(self.y) if self.weight is None else self.weight.sum()

    def max(self, x):
        return self.xp.amax(x, 0)

    def means(self, x):
        """The mean that belongs beside each sample."""
        return self.mean(x)

    def centred(self, x):
        return x - self.means(x)

    def var(self, x):
        return self.mean(self.centred(x) ** 2)

    def quantile(self, x, level):
        if self.weight is not None:
            raise NotImplementedError("a weighted quantile is no one-liner")
        if self.xp is np:
            return np.quantile(x, level, axis=0, method="averaged_inverted_cdf")
        ordered, position = x.sort(0).values, len(x) * level
        return (ordered[math.ceil(position) - 1] + ordered[math.floor(position)]) / 2


class Groups(Columns):
    """The same for each group of one column, by `bincount` or `index_add_`."""

    def __init__(self, y, p, codes, n_groups):
        super().__init__(y, p)
        self.codes, self.n_groups = codes, n_groups
        self.counts = self.total(None if self.xp is np else torch.ones_like(y))

    def total(self, x):
        if self.xp is np:
            return np.bincount(self.codes, x, self.n_groups)
        return self.y.new_zeros(self.n_groups).index_add_(0, self.codes, x.to(self.y.dtype))

    def mean(self, x):
        return self.total(x) / self.counts

    @property
    def count(self):
        return self.counts

    def max(self, x):
        if self.xp is torch:
            largest = x.new_empty(self.n_groups)
            return largest.scatter_reduce_(0, self.codes, x, "amax", include_self=False)
        largest = np.full(self.n_groups, -np.inf, x.dtype)
        np.maximum.at(largest, self.codes, x)
        return largest

    def means(self, x):
        return self.mean(x)[self.codes]

    def quantile(self, x, level):
        raise NotImplementedError("a quantile for each group takes a loop")


def mae(c):
    return c.mean(abs(c.e))


def mse(c):
    return c.mean(c.e**2)


def unexplained(c):
    return mse(c) / c.var(c.y)


def moments(c):
    y, p = c.centred(c.y), c.centred(c.p)
    return c.mean(y * p), c.mean(y * y), c.mean(p * p)


def pearson(c):
    covariance, of_y, of_p = moments(c)
    return covariance / (of_y * of_p) ** 0.5


def concordance(c):
    covariance, of_y, of_p = moments(c)
    return 2 * covariance / (of_y + of_p + c.mean(c.e) ** 2)


def kling_gupta(c, version):
    covariance, of_y, of_p = moments(c)
    means, spreads = c.mean(c.p) / c.mean(c.y), (of_p / of_y) ** 0.5
    ratios = covariance / (of_y * of_p) ** 0.5, means, spreads / (means if version == 2012 else 1)
    return 1 - sum((ratio - 1) ** 2 for ratio in ratios) ** 0.5


def willmott(c):
    y = c.centred(c.y)
    return 1 - mse(c) / c.mean((abs(y + c.e) + abs(y)) ** 2)


def msle(c):
    return c.mean((c.xp.log1p(c.p) - c.xp.log1p(c.y)) ** 2)


def huber(c, delta):
    size = abs(c.e)
    inner = size.clip(max=delta)
    return c.mean(inner * (size - inner / 2))


def pinball(c, alpha):
    e = c.e
    return c.mean(c.xp.maximum(-alpha * e, (1 - alpha) * e))


def nrmse(c, normalization):
    scale = {
        "mean": lambda: abs(c.mean(c.y)),
        "range": lambda: c.max(c.y) + c.max(-c.y),
        "l2": lambda: (c.mean(c.y**2) * c.count) ** 0.5,
        "std": lambda: c.var(c.y) ** 0.5,
        "iqr": lambda: c.quantile(c.y, 0.75) - c.quantile(c.y, 0.25),
    }[normalization]
    return mse(c) ** 0.5 / scale()


def tweedie(c, power, p):
    if power == 0:
        return c.mean((p - c.y) ** 2)
    a, b = 1 - power, 2 - power
    return 2 * c.mean(c.y**b / (a * b) - c.y * p**a / a + p**b / b)


def shares(c):
    """Columns scaled to a mean of 1."""
    return c.y / c.means(c.y), c.p / c.means(c.p)


def divergence(c, y, p):
    return c.mean(y * c.xp.log(y / p))


def jensen_shannon(c):
    y, p = shares(c)
    middle = (y + p) / 2
    return (divergence(c, y, middle) + divergence(c, p, middle)) / 2


def critical_success(c, threshold):
    observed, predicted = c.y >= threshold, c.p >= threshold
    return c.mean(observed & predicted) / c.mean(observed | predicted)


def absolute_correlation(c):
    y, p = c.centred(c.y), c.centred(c.p)
    return c.mean(abs(y * p)) / (c.mean(y * y) * c.mean(p * p)) ** 0.5


def naive_error(y_train, period, power):
    series = np.asarray(y_train)
    return float((abs(series[period:] - series[:-period]) ** power).mean())


def winkler(c, alpha):
    lower, upper = c.p[..., 0], c.p[..., 1]
    return c.mean(upper - lower + ((lower - c.y).clip(0) + (c.y - upper).clip(0)) * (2 / alpha))


EXPRESSIONS = {
    "explained_variance_score": lambda c: 1 - c.var(c.e) / c.var(c.y),
    "r2_score": lambda c: 1 - unexplained(c),
    "adjusted_r2_score": lambda c, n_features: (
        1 - unexplained(c) * (c.count - 1) / (c.count - n_features - 1)
    ),
    "residual_standard_error": lambda c, n_features: (
        (mse(c) * c.count / (c.count - n_features - 1)) ** 0.5
    ),
    "minkowski_distance": lambda c, p: (c.mean(abs(c.e) ** p) * c.count) ** (1 / p),
    "max_error": lambda c: c.max(abs(c.e)),
    "mean_absolute_error": mae,
    "mean_squared_error": mse,
    "root_mean_squared_error": lambda c: mse(c) ** 0.5,
    "mean_bias_error": lambda c: c.mean(c.e),
    "coefficient_of_residual_mass": lambda c: c.mean(c.e) / c.mean(c.y),
    "pearson_correlation": pearson,
    "median_absolute_error": lambda c: c.quantile(abs(c.e), 0.5),
    "mean_squared_log_error": msle,
    "root_mean_squared_log_error": lambda c: msle(c) ** 0.5,
    "log_cosh_error": lambda c: c.mean(c.xp.log(c.xp.cosh(c.e))),
    "mean_huber_loss": huber,
    "mean_pinball_loss": pinball,
    "mean_absolute_percentage_error": lambda c: c.mean(abs(c.e / c.y)),
    "mean_percentage_error": lambda c: -c.mean(c.e / c.y),
    "root_mean_squared_percentage_error": lambda c: c.mean((c.e / c.y) ** 2) ** 0.5,
    "median_absolute_percentage_error": lambda c: c.quantile(abs(c.e / c.y), 0.5),
    "symmetric_mean_absolute_percentage_error": (
        lambda c: 2 * c.mean(abs(c.e) / (abs(c.y) + abs(c.p)))
    ),
    "weighted_mean_absolute_percentage_error": lambda c: mae(c) / c.mean(abs(c.y)),
    "mean_arctangent_absolute_percentage_error": lambda c: c.mean(c.xp.arctan(abs(c.e / c.y))),
    "ratio_within_tolerance": lambda c, tolerance: c.mean(abs(c.y / c.p - 1) <= tolerance),
    "normalized_root_mean_squared_error": nrmse,
    "relative_squared_error": unexplained,
    "root_relative_squared_error": lambda c: unexplained(c) ** 0.5,
    "relative_absolute_error": lambda c: mae(c) / c.mean(abs(c.centred(c.y))),
    "mean_absolute_scaled_error": lambda c, **naive: mae(c) / naive_error(**naive, power=1),
    "root_mean_squared_scaled_error": (
        lambda c, **naive: (mse(c) / naive_error(**naive, power=2)) ** 0.5
    ),
    "normalized_nash_sutcliffe_efficiency": lambda c: 1 / (1 + unexplained(c)),
    "kling_gupta_efficiency": kling_gupta,
    "overall_index": lambda c: (2 - nrmse(c, "range") - unexplained(c)) / 2,
    "willmott_index": willmott,
    "confidence_index": lambda c: pearson(c) * willmott(c),
    "deviation_of_runoff_volume": lambda c: c.mean(c.p) / c.mean(c.y),
    "mean_tweedie_deviance": lambda c, power: tweedie(c, power, c.p),
    "d2_tweedie_score": lambda c, power: (
        1 - tweedie(c, power, c.p) / tweedie(c, power, c.means(c.y))
    ),
    "mean_poisson_deviance": lambda c: 2 * c.mean(c.y * c.xp.log(c.y / c.p) + c.e),
    "mean_gamma_deviance": lambda c: 2 * c.mean(c.xp.log(c.p / c.y) + c.y / c.p - 1),
    "squared_pearson_correlation": lambda c: pearson(c) ** 2,
    "absolute_deviation_correlation": absolute_correlation,
    "covariance": lambda c, correction=0: (
        c.mean(c.centred(c.y) * c.centred(c.p)) * (c.count / (c.count - correction))
    ),
    "critical_success_index": critical_success,
    "kl_divergence": lambda c: divergence(c, *shares(c)),
    "jensen_shannon_divergence": jensen_shannon,
    "concordance_correlation": concordance,
    "cosine_similarity": lambda c: c.mean(c.y * c.p) / (c.mean(c.y**2) * c.mean(c.p**2)) ** 0.5,
    "interval_coverage": lambda c: c.mean((c.p[..., 0] <= c.y) & (c.y <= c.p[..., 1])),
    "interval_score": winkler,
}
