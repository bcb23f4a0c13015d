"""One table of what every metric must equal: its textbook formula in mpmath, and other libraries.

The formulas here share nothing with the package and make no effort to be fast or stable: 300 bits
absorb any cancellation. Peers are imported when first called.
"""

import functools
import importlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import mpmath
import numpy as np

import xpmetrics as xm

mp = mpmath.mp.clone()
mp.prec = 300
EPSILON = mp.mpf(2) ** -52


def each(function, *columns):
    return np.frompyfunc(function, len(columns), 1)(*columns)


def precise(values):
    return each(mp.mpf, np.asarray(values, dtype=float))


class Column:
    """One output in high precision: truth `y`, prediction `p`, error `e` and weights `w`."""

    def __init__(self, y, p, w):
        self.y, self.p, self.w, self.n = y, p, w, len(y)
        self.e = p - y if p.ndim == 1 else None

    def predicting(self, value):
        return Column(self.y, self.y * 0 + value, self.w)

    def sum(self, x):
        return mp.fsum(self.w * x)

    def mean(self, x):
        return self.sum(x) / mp.fsum(self.w)

    def centred(self, x):
        return x - self.mean(x)

    def cov(self, a, b):
        return self.mean(self.centred(a) * self.centred(b))

    def var(self, x):
        return self.cov(x, x)

    def std(self, x):
        return mp.sqrt(self.var(x))

    def correlation(self, a, b):
        return self.cov(a, b) / (self.std(a) * self.std(b))

    def quantile(self, x, level):
        target = mp.fsum(self.w) * level
        reaching = [v for v in x if self.sum(x <= v) >= target]
        passing = [v for v in x if self.sum(x <= v) > target]
        return (min(reaching) + min(passing, default=max(x))) / 2

    def rank(self, x):
        return np.array([self.sum(x < v) + self.sum(x == v) / 2 for v in x])

    def over_pairs(self, terms):
        """The weighted sum of a square table with a term for every ordered pair of samples."""
        return self.sum(np.array([self.sum(row) for row in terms]))


def mae(c):
    return c.mean(abs(c.e))


def mse(c):
    return c.mean(c.e**2)


def rmse(c):
    return mp.sqrt(mse(c))


def skill(c, loss, null_loss):
    if c.n < 2:
        return mp.nan
    return 1 - loss / null_loss if null_loss else float(loss == 0)


def r2(c):
    return skill(c, mse(c), c.var(c.y))


def efficiency(c):
    return 1 - mse(c) / c.var(c.y)


def pearson(c):
    return c.correlation(c.y, c.p)


def spare_rows(c, n_features):
    return max(c.n - n_features - 1, 0)


def msle(c):
    return c.mean((each(mp.log1p, c.p) - each(mp.log1p, c.y)) ** 2)


def huber(c, delta):
    return c.mean(each(lambda a: a * a / 2 if a <= delta else delta * (a - delta / 2), abs(c.e)))


def pinball(c, alpha):
    return c.mean(each(lambda e: -e * alpha if e < 0 else e * (1 - mp.mpf(alpha)), c.e))


def d2_pinball(c, alpha=0.5):
    return skill(c, pinball(c, alpha), min(pinball(c.predicting(v), alpha) for v in set(c.y)))


def relative(c):
    return c.e / each(lambda y: max(abs(y), EPSILON) * (-1 if y < 0 else 1), c.y)


def smape(c):
    return c.mean(each(lambda y, p: 2 * abs(p - y) / (abs(y) + abs(p)) if y != p else 0, c.y, c.p))


def within(c, tolerance):
    return c.mean(each(lambda y, p: y == p or (p != 0 and abs(y / p - 1) <= tolerance), c.y, c.p))


def nrmse(c, normalization):
    scale = {
        "mean": lambda: abs(c.mean(c.y)),
        "range": lambda: max(c.y) - min(c.y),
        "std": lambda: c.std(c.y),
        "iqr": lambda: c.quantile(c.y, 0.75) - c.quantile(c.y, 0.25),
        "l2": lambda: mp.sqrt(c.sum(c.y**2)),
    }
    return rmse(c) / scale[normalization]()


def scaled(error):
    def formula(c, y_train, period):
        series = precise(y_train)
        return error(c) / error(Column(series[period:], series[:-period], series[period:] * 0 + 1))

    return formula


def directional(c):
    agree = each(mp.sign, np.diff(c.y)) == each(mp.sign, np.diff(c.p))
    return mp.fsum(c.w[1:] * agree) / mp.fsum(c.w[1:])


def kge(c, version):
    means, spreads = c.mean(c.p) / c.mean(c.y), c.std(c.p) / c.std(c.y)
    ratios = pearson(c), means, spreads / means if version == 2012 else spreads
    return 1 - mp.sqrt(mp.fsum((ratio - 1) ** 2 for ratio in ratios))


def willmott(c):
    return 1 - mse(c) / c.mean((abs(c.p - c.mean(c.y)) + abs(c.centred(c.y))) ** 2)


def y_log_ratio(y, p):
    return 0 if y == 0 else y * mp.log(y / p) if p else mp.inf


def tweedie(c, power):
    k = mp.mpf(power)

    def half(y, p):
        if k == 1:
            return y_log_ratio(y, p) - y + p
        if k == 2:
            return mp.log(p / y) + y / p - 1
        first = (y if y > 0 else 0) ** (2 - k) / ((1 - k) * (2 - k))
        return first - y * p ** (1 - k) / (1 - k) + p ** (2 - k) / (2 - k)

    return mse(c) if k == 0 else 2 * c.mean(each(lambda y, p: y != p and half(y, p), c.y, c.p))


def d2_tweedie(c, power):
    return skill(c, tweedie(c, power), tweedie(c.predicting(c.mean(c.y)), power))


def kendall(c, variant):
    first, second = (np.sign(np.subtract.outer(x, x).astype(float)) for x in (c.y, c.p))
    surplus = c.over_pairs(first * second)
    if variant == "b":
        return surplus / mp.sqrt(c.over_pairs(first**2) * c.over_pairs(second**2))
    classes = min(len(set(c.y)), len(set(c.p)))
    return surplus * classes / (mp.fsum(c.w) ** 2 * (classes - 1))


def residual_gini(c):
    size = abs(c.e)
    return c.over_pairs(abs(np.subtract.outer(size, size))) / (2 * mp.fsum(c.w) * c.sum(size))


def csi(c, threshold):
    observed, predicted = c.y >= threshold, c.p >= threshold
    hits = c.sum(observed & predicted)
    return hits / (hits + c.sum(observed & ~predicted) + c.sum(~observed & predicted))


def kullback_leibler(c):
    return c.sum(each(y_log_ratio, c.y / c.sum(c.y), c.p / c.sum(c.p)))


def jensen_shannon(c):
    y, p = c.y / c.sum(c.y), c.p / c.sum(c.p)
    return c.sum(each(y_log_ratio, y, (y + p) / 2) + each(y_log_ratio, p, (y + p) / 2)) / 2


def crps(c):
    spread = abs(c.p[:, :, None] - c.p[:, None, :]).mean(axis=(1, 2))
    return c.mean(abs(c.p - c.y[:, None]).mean(axis=1) - spread / 2)


def winkler(c, alpha):
    lower, upper = c.p.T
    miss = (lower - c.y) * (c.y < lower) + (c.y - upper) * (c.y > upper)
    return c.mean(upper - lower + miss * 2 / alpha)


@dataclass(frozen=True, eq=False)
class Peer:
    """The same metric in another library. Benchmarks time `function`, so it converts nothing."""

    library: str
    module: str
    bind: Callable  # from the imported module to `function(y_true, y_pred)`
    weighted: bool = False  # it takes sample_weight too
    columns: bool = True  # it may be given (n, outputs)
    name: str = ""  # its name there
    options: dict = field(default_factory=dict)

    @property
    def takes_tensors(self):
        return self.module.startswith("torch")

    @functools.cached_property
    def function(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # torcheval uses torch.jit.script
            return self.bind(importlib.import_module(self.module))

    def score(self, y_true, y_pred, **weights):
        """The value for one output of NumPy data."""
        if not self.takes_tensors:
            return self.function(y_true, y_pred, **weights)
        return self.function(*map(importlib.import_module("torch").as_tensor, (y_true, y_pred)))


def sklearn(name, **options):
    def bind(module):
        return functools.partial(getattr(module, name), **options)

    return Peer("scikit-learn", "sklearn.metrics", bind, weighted=name != "max_error")


def scipy(module, call, columns=False):
    return Peer("scipy", f"scipy.{module}", lambda m: functools.partial(call, m), columns=columns)


def prediction_first(library, module, name, /, **options):
    def bind(imported):
        function = getattr(imported, name)
        return lambda y, p: function(p, y, **options)

    return Peer(library, module, bind, name=name, options=options)


torchmetrics = functools.partial(
    prediction_first, "torchmetrics", "torchmetrics.functional.regression"
)
torcheval = functools.partial(prediction_first, "torcheval", "torcheval.metrics.functional")
torch = functools.partial(prediction_first, "torch", "torch.nn.functional")
hydroerr = functools.partial(prediction_first, "HydroErr", "HydroErr")


def permetrics(code, options=lambda y: {}):
    def bind(module):
        return lambda y, p: getattr(module.RegressionMetric(y, p), code)(**options(y))

    return Peer("permetrics", "permetrics", bind)


def three_features(y):
    return {"X_shape": (len(y), 3)}


@dataclass(frozen=True, eq=False)
class Reference:
    name: str
    formula: Callable
    peers: tuple[Peer, ...] = ()
    parameters: dict = field(default_factory=dict)
    positive: bool = False  # the data must be positive
    members: int | None = None  # the size of y_pred's extra last axis
    score: bool = False  # its tolerance is relative to max(1, |value|), not to the value
    counts_rows: bool = False  # an integer weight is not the same as repeated rows
    grows: bool = False  # scaling all the weights changes it
    ordered: bool = False  # it depends on the order of the rows
    smooth: bool = True  # its gradient is not zero almost everywhere

    @property
    def key(self):
        """Unique in the table."""
        shown = (f"{k}={v}" for k, v in self.parameters.items() if k != "y_train")
        return ",".join([self.name, *shown])

    @property
    def metric(self):
        """The metric with its parameters, to call or to give to `evaluate` or an `Accumulator`."""
        function = getattr(xm, self.name)
        return functools.partial(function, **self.parameters) if self.parameters else function

    def data(self, shape, seed=0):
        return make_data(shape, seed, positive=self.positive, members=self.members)

    def exact(self, y_true, y_pred, sample_weight=None):
        """The value for one output of finite data. NaN stands for any undefined result."""
        weight = np.ones(len(y_true)) if sample_weight is None else np.asarray(sample_weight)
        column = Column(*(precise(np.asarray(x)[weight != 0]) for x in (y_true, y_pred, weight)))
        try:
            return float(self.formula(column, **self.parameters))
        except ZeroDivisionError:
            return math.nan

    def matches(self, actual, expected, tolerance=1e-10):
        """Whether `actual` is within the promised error of `expected`, or both are undefined."""
        if not math.isfinite(expected):
            return not math.isfinite(actual)
        return abs(actual - expected) <= tolerance * max(abs(expected), self.score)

    def __repr__(self):
        return self.key


def make_data(shape, seed=0, *, positive=True, members=None):
    """A truth and a fair, biased prediction, in float64. Positive data suit every metric."""
    rng = np.random.default_rng(seed)
    y_true = rng.normal(1.0, 2.0, shape)
    if members is None:
        y_pred = 0.9 * y_true + rng.normal(0.6, 0.8, shape)
    else:
        y_pred = np.sort(y_true[..., None] + rng.normal(0.3, 1.0, (*y_true.shape, members)))
    return (np.exp(y_true / 3), np.exp(y_pred / 3)) if positive else (y_true, y_pred)


def error(name, formula, *peers, **traits):
    return Reference(name, formula, peers, **traits)


def score(name, formula, *peers, **traits):
    return Reference(name, formula, peers, score=True, **traits)


SEASONS = {"y_train": np.array([3.0, 1.0, 4.0, 1.5, 5.0, 9.0, 2.5, 6.0]), "period": 2}

# fmt: off
REFERENCES = [
    score("explained_variance_score", lambda c: skill(c, c.var(c.e), c.var(c.y)),
          sklearn("explained_variance_score"), torchmetrics("explained_variance"),
          permetrics("EVS")),
    score("r2_score", r2, sklearn("r2_score"), torchmetrics("r2_score"), permetrics("R2"),
          hydroerr("nse"), torcheval("r2_score")),
    score("adjusted_r2_score",
          lambda c, n_features: 1 - (1 - mp.mpf(r2(c))) * (c.n - 1) / spare_rows(c, n_features),
          torchmetrics("r2_score", adjusted=3), permetrics("AR2", three_features),
          torcheval("r2_score", num_regressors=3), parameters={"n_features": 3}, counts_rows=True),
    error("mean_absolute_error", mae, sklearn("mean_absolute_error"),
          torchmetrics("mean_absolute_error"), permetrics("MAE"), torch("l1_loss"),
          hydroerr("mae")),
    error("mean_squared_error", mse, sklearn("mean_squared_error"),
          torchmetrics("mean_squared_error"), permetrics("MSE"), torch("mse_loss"), hydroerr("mse"),
          torcheval("mean_squared_error")),
    error("root_mean_squared_error", rmse, sklearn("root_mean_squared_error"),
          torchmetrics("mean_squared_error", squared=False), permetrics("RMSE"), hydroerr("rmse")),
    error("mean_bias_error", lambda c: c.mean(c.e), permetrics("MBE"), hydroerr("me")),
    error("coefficient_of_residual_mass", lambda c: c.sum(c.e) / c.sum(c.y), permetrics("CRM")),
    score("pearson_correlation", pearson,
          scipy("stats", lambda m, y, p: m.pearsonr(y, p)[0], columns=True),
          torchmetrics("pearson_corrcoef"), permetrics("R"), hydroerr("pearson_r")),
    error("max_error", lambda c: max(abs(c.e)), sklearn("max_error"), permetrics("ME")),
    error("median_absolute_error", lambda c: c.quantile(abs(c.e), 0.5),
          sklearn("median_absolute_error"), permetrics("MedAE"), hydroerr("mdae")),
    error("mean_squared_log_error", msle, sklearn("mean_squared_log_error"),
          torchmetrics("mean_squared_log_error"), permetrics("MSLE"), positive=True),
    error("root_mean_squared_log_error", lambda c: mp.sqrt(msle(c)),
          sklearn("root_mean_squared_log_error"), hydroerr("rmsle"), positive=True),
    error("log_cosh_error", lambda c: c.mean(each(lambda e: mp.log1p(2 * mp.sinh(e / 2)**2), c.e)),
          torchmetrics("log_cosh_error")),
    error("mean_huber_loss", huber, torch("huber_loss", delta=0.5), parameters={"delta": 0.5}),
    error("mean_pinball_loss", pinball, sklearn("mean_pinball_loss", alpha=0.9),
          parameters={"alpha": 0.9}),
    error("minkowski_distance", lambda c, p: c.sum(abs(c.e) ** p) ** (1 / mp.mpf(p)),
          scipy("spatial.distance", lambda m, y, p: m.minkowski(y, p, 1.5)),
          torchmetrics("minkowski_distance", p=1.5), parameters={"p": 1.5}, grows=True),
    error("residual_standard_error",
          lambda c, n_features: mp.sqrt(mse(c) * c.n / spare_rows(c, n_features)),
          permetrics("RSE", three_features), parameters={"n_features": 3}, counts_rows=True),
    error("mean_absolute_percentage_error", lambda c: c.mean(abs(relative(c))),
          sklearn("mean_absolute_percentage_error"),
          torchmetrics("mean_absolute_percentage_error"), permetrics("MAPE")),
    error("mean_percentage_error", lambda c: -c.mean(relative(c)), permetrics("MPE")),
    error("root_mean_squared_percentage_error", lambda c: mp.sqrt(c.mean(relative(c) ** 2))),
    error("median_absolute_percentage_error", lambda c: c.quantile(abs(relative(c)), 0.5)),
    error("symmetric_mean_absolute_percentage_error", smape,
          torchmetrics("symmetric_mean_absolute_percentage_error"), permetrics("SMAPE_NP")),
    error("weighted_mean_absolute_percentage_error", lambda c: c.sum(abs(c.e)) / c.sum(abs(c.y)),
          torchmetrics("weighted_mean_absolute_percentage_error")),
    error("mean_arctangent_absolute_percentage_error",
          lambda c: c.mean(each(mp.atan2, abs(c.e), abs(c.y))),
          permetrics("MAAPE"), hydroerr("maape")),
    score("ratio_within_tolerance", within, permetrics("A20"), parameters={"tolerance": 0.2},
          smooth=False),
    *(error("normalized_root_mean_squared_error", nrmse,
            torchmetrics("normalized_root_mean_squared_error", normalization=scale),
            parameters={"normalization": scale}, grows=scale == "l2")
      for scale in ("mean", "range", "std", "l2")),
    error("normalized_root_mean_squared_error", nrmse, parameters={"normalization": "iqr"}),
    error("relative_squared_error", lambda c: mse(c) / c.var(c.y),
          torchmetrics("relative_squared_error")),
    error("root_relative_squared_error", lambda c: mp.sqrt(mse(c) / c.var(c.y)),
          torchmetrics("relative_squared_error", squared=False), permetrics("RRSE")),
    error("relative_absolute_error", lambda c: mae(c) / c.mean(abs(c.centred(c.y))),
          permetrics("RAE")),
    error("mean_absolute_scaled_error", scaled(mae), parameters=SEASONS),
    error("root_mean_squared_scaled_error", scaled(rmse), parameters=SEASONS),
    score("directional_accuracy", directional, permetrics("PCD"), counts_rows=True, ordered=True,
          smooth=False),
    score("normalized_nash_sutcliffe_efficiency",
          lambda c: c.var(c.y) / (c.var(c.y) + mse(c)) if c.n > 1 else mp.nan, permetrics("NNSE")),
    score("kling_gupta_efficiency", kge, hydroerr("kge_2009"), parameters={"version": 2009}),
    score("kling_gupta_efficiency", kge, hydroerr("kge_2012"), permetrics("KGE"),
          parameters={"version": 2012}),
    score("overall_index", lambda c: (1 - nrmse(c, "range") + efficiency(c)) / 2, permetrics("OI")),
    score("willmott_index", willmott, permetrics("WI"), hydroerr("d")),
    score("confidence_index", lambda c: pearson(c) * willmott(c), permetrics("CI")),
    score("deviation_of_runoff_volume", lambda c: c.sum(c.p) / c.sum(c.y), permetrics("DRV")),
    *(error("mean_tweedie_deviance", tweedie, sklearn("mean_tweedie_deviance", power=power),
            torchmetrics("tweedie_deviance_score", power=power), parameters={"power": power},
            positive=power != 0)
      for power in (0, 1.5)),
    error("mean_poisson_deviance", lambda c: tweedie(c, 1), sklearn("mean_poisson_deviance"),
          torchmetrics("tweedie_deviance_score", power=1), positive=True),
    error("mean_gamma_deviance", lambda c: tweedie(c, 2), sklearn("mean_gamma_deviance"),
          torchmetrics("tweedie_deviance_score", power=2), positive=True),
    score("d2_tweedie_score", d2_tweedie, sklearn("d2_tweedie_score", power=1.25),
          parameters={"power": 1.25}, positive=True),
    score("d2_pinball_score", d2_pinball, sklearn("d2_pinball_score", alpha=0.75),
          parameters={"alpha": 0.75}),
    score("d2_absolute_error_score", d2_pinball, sklearn("d2_absolute_error_score")),
    score("squared_pearson_correlation", lambda c: pearson(c) ** 2, permetrics("RSQ"),
          hydroerr("r_squared")),
    score("absolute_deviation_correlation",
          lambda c: c.mean(abs(c.centred(c.y) * c.centred(c.p))) / (c.std(c.y) * c.std(c.p)),
          permetrics("APCC")),
    error("covariance", lambda c: c.cov(c.y, c.p), permetrics("COV")),
    error("covariance", lambda c, correction: c.cov(c.y, c.p) * c.n / (c.n - correction),
          permetrics("COV", lambda y: {"sample": True}), parameters={"correction": 1},
          counts_rows=True),
    # torchmetrics divides these moments by n - 1, which gives another value where there is a bias.
    score("concordance_correlation",
          lambda c: 2 * c.cov(c.y, c.p) / (c.var(c.y) + c.var(c.p) + c.mean(c.e) ** 2)),
    score("cosine_similarity", lambda c: c.sum(c.y * c.p) / mp.sqrt(c.sum(c.y**2) * c.sum(c.p**2)),
          scipy("spatial.distance", lambda m, y, p: 1 - m.cosine(y, p)),
          torch("cosine_similarity", dim=0)),
    score("spearman_correlation", lambda c: c.correlation(c.rank(c.y), c.rank(c.p)),
          scipy("stats", lambda m, y, p: m.spearmanr(y, p)[0]), torchmetrics("spearman_corrcoef"),
          smooth=False),
    score("kendall_tau", kendall, scipy("stats", lambda m, y, p: m.kendalltau(y, p)[0]),
          parameters={"variant": "b"}, smooth=False),
    score("kendall_tau", kendall,
          scipy("stats", lambda m, y, p: m.kendalltau(y, p, variant="c")[0]),
          parameters={"variant": "c"}, smooth=False),
    score("normalized_gini_score", lambda c: c.cov(c.y, c.rank(c.p)) / c.cov(c.y, c.rank(c.y)),
          permetrics("NGINI"), smooth=False),
    score("residual_gini_index", residual_gini, permetrics("RGINI")),
    score("critical_success_index", csi, torchmetrics("critical_success_index", threshold=1.25),
          parameters={"threshold": 1.25}, smooth=False),
    error("kl_divergence", kullback_leibler,
          scipy("stats", lambda m, y, p: m.entropy(y, p), columns=True), positive=True),
    error("jensen_shannon_divergence", jensen_shannon,
          scipy("spatial.distance", lambda m, y, p: m.jensenshannon(y, p) ** 2, columns=True),
          positive=True),
    error("crps_ensemble", crps, torchmetrics("continuous_ranked_probability_score"), members=5),
    score("interval_coverage", lambda c: c.mean((c.p[:, 0] <= c.y) & (c.y <= c.p[:, 1])),
          members=2, smooth=False),
    error("interval_score", winkler, parameters={"alpha": 0.2}, members=2),
]
# fmt: on

BY_KEY = {reference.key: reference for reference in REFERENCES}
# The rows whose y_pred has the shape of y_true, which can share one `evaluate` on positive data.
POINTWISE = [reference for reference in REFERENCES if reference.members is None]
