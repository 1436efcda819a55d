"""Reference values from R 4.2, survey 4.1.1 and glmnet 4.1.6. Each case is named by its call, where

d <- svydesign(~1, strata = ~REG, weights = ~w, fpc = ~region_size, data = s)   # dl: the same on LONELY
d2 <- svydesign(~CL + LABEL, fpc = ~clusters + cluster_size, data = two_stage)
cal <- function(d, f, ...) calibrate(d, f, colSums(model.matrix(f, towns)), ...)
f <- ~kind + P75; g <- cal(d, f)
reps <- function(...) svrepdesign(data = s, weights = ~w, repweights = "rep[0-9]+", mse = TRUE, ...)
lonely <- function(rule, x) { options(survey.lonely.psu = rule); x }
"""

import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxsel
from tests.survey.towns import CALIBRATED, DESIGN, LONELY, REPLICATES, STAGES, STRATIFIED, TOWNS


def compute_log_ratio(weights, values):
    totals = weights @ values
    return jnp.log(totals[0] / totals[1])


CASES = {
    "svytotal(~RMT85, d)": ("RMT85 ~ 1", DESIGN, [84540.2156], [23604.4182]),
    "svytotal(~RMT85 + factor(CS82 > 9), g)": (
        "RMT85 + C(CS82 > 9) ~ kind + P75",
        CALIBRATED,
        [73218.2041, 169.963657, 114.036343],
        [3872.92107, 6.80366448, 6.80366448],
    ),
    "svyby(~RMT85, ~large, g, svytotal)": (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"by": "large"},
        [13597.175, 59621.0291],
        [1146.17567, 3530.83415],
    ),
    "svyby(~RMT85, ~kind + large, g, svymean)": (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"by": ["large", "kind"], "statistic": "mean"},
        [76.8709934, 73.0813405, 88.0641482, 337.271053, 739.59744],
        [7.80351482, 6.05326127, 6.01408185, 40.7337715, 144.231277],
    ),
    "svyratio(~RMT85, ~P85, g)": (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"statistic": "ratio", "denominator": "P85"},
        [8.81948976],
        [0.519214816],
    ),
    "svytotal(~RMT85, subset(g, S82 > 41 & large))": (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"where": "S82 > 41 & large"},
        [58841.9598],
        [3590.02201],
    ),
    "svymean(~gappy, g, na.rm = TRUE)": (
        "gappy ~ kind + P75",
        CALIBRATED | {"statistic": "mean", "missing": "exclude"},
        [1944.99225],
        [125.117016],
    ),
    "svycontrast(svyby(~RMT85, ~large, d, svymean, covmat = TRUE), c(-1, 1))": (
        "RMT85 ~ 1",
        DESIGN | {"by": "large", "statistic": "mean", "versus": False},
        [510.420134],
        [183.661648],
    ),
    "svycontrast(svytotal(~RMT85 + ME84, g), quote(log(RMT85 / ME84)))": (
        "RMT85 + ME84 ~ kind + P75",
        CALIBRATED | {"statistic": compute_log_ratio},
        [-1.9631418],
        [0.0110104341],
    ),
    'svytotal(~RMT85, cal(d, f, calfun = "raking", epsilon = 1e-12))': (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"calibration": "raking"},
        [73238.2614],
        [3871.47268],
    ),
    'svytotal(~RMT85, cal(d, f, calfun = "logit", bounds = c(0.5, 1.6), epsilon = 1e-12))': (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"calibration": "logit", "bounds": (0.5, 1.6)},
        [73242.6115],
        [3870.90608],
    ),
    "svytotal(~RMT85, cal(d, ~0 + P75, variance = 1))": (
        "RMT85 ~ 0 + P75",
        CALIBRATED | {"dispersion": "P75"},
        [75560.3387],
        [8207.83933],
    ),
    'svytotal(~RMT85, as.svrepdesign(d, "JKn", mse = TRUE) |> cal(f, compress = FALSE))': (
        "RMT85 ~ kind + P75",
        CALIBRATED | {"variance": "jackknife"},
        [73218.2042],
        [8249.81895],
    ),
    "svytotal(~RMT85, d2)": ("RMT85 ~ 1", STAGES, [53603.125], [10595.0041]),
    "svymean(~RMT85, cal(d2, f))": (
        "RMT85 ~ kind + P75",
        STAGES | {"population": TOWNS, "statistic": "mean"},
        [239.267477],
        [5.73624388],
    ),
    'svytotal(~RMT85, svydesign(~1, strata = ~I(chance == 1), fpc = ~chance, pps = "brewer", data = s))': (
        "RMT85 ~ 1",
        {"sample": STRATIFIED, "probabilities": "chance"},
        [69351.6415],
        [945.150048],
    ),
    'svytotal(~RMT85, cal(reps(type = "Fay", rho = 0.5), f, compress = FALSE))': (
        "RMT85 ~ kind + P75",
        REPLICATES | {"fay": 0.5, "population": TOWNS},
        [73218.2042],
        [4202.67857],
    ),
    'svymean(~RMT85, reps(type = "BRR"))': (
        "RMT85 ~ 1",
        REPLICATES | {"replicate_method": "brr", "statistic": "mean"},
        [297.676815],
        [47.9076236],
    ),
    'svytotal(~RMT85, reps(type = "bootstrap"))': (
        "RMT85 ~ 1",
        REPLICATES | {"replicate_method": "bootstrap"},
        [84540.2156],
        [14076.0064],
    ),
    'svytotal(~RMT85, reps(type = "JK1", scale = 15 / 16))': (
        "RMT85 ~ 1",
        REPLICATES | {"replicate_method": "jackknife"},
        [84540.2156],
        [52785.0239],
    ),
    'svytotal(~RMT85, reps(type = "successive-difference"))': (
        "RMT85 ~ 1",
        REPLICATES | {"replicate_method": "successive-differences"},
        [84540.2156],
        [27258.0691],
    ),
    'lonely("remove", svymean(~RMT85, dl))': (
        "RMT85 ~ 1",
        DESIGN | {"sample": LONELY, "lonely": "remove", "statistic": "mean"},
        [305.830305],
        [86.5309141],
    ),
    'lonely("average", svymean(~RMT85, dl))': (
        "RMT85 ~ 1",
        DESIGN | {"sample": LONELY, "lonely": "average", "statistic": "mean"},
        [305.830305],
        [92.5054382],
    ),
    'lonely("adjust", svymean(~RMT85, dl))': (
        "RMT85 ~ 1",
        DESIGN | {"sample": LONELY, "lonely": "adjust", "statistic": "mean"},
        [305.830305],
        [86.5775145],
    ),
    'lonely("average", svyby(~RMT85, ~I(REG > 5), dl, svymean))': (
        "RMT85 ~ 1",
        DESIGN | {"sample": LONELY, "lonely": "average", "statistic": "mean", "by": LONELY.REG > 5},
        [370.9080467, 130.2307022],
        [118.2881848, 28.3811661],
    ),
    'svytotal(~RMT85, as.svrepdesign(d2, "JK1", mse = TRUE))': (
        "RMT85 ~ 1",
        STAGES | {"variance": "jackknife"},
        [53603.125],
        [9628.8745],
    ),
    **{
        f'lonely("{rule}", svymean(~RMT85, as.svrepdesign(dl, "JKn", mse = TRUE)))': (
            "RMT85 ~ 1",
            DESIGN | {"sample": LONELY, "lonely": rule, "statistic": "mean", "variance": "jackknife"},
            [305.830305],
            [se],
        )
        for rule, se in {"remove": 86.53091406, "average": 87.17427544, "adjust": 86.57582897}.items()
    },
}


@pytest.mark.parametrize("call", CASES)
def test_estimates_and_standard_errors(call):
    formula, options, estimates, errors = CASES[call]
    variance = {} if "replicate_weights" in options else {"variance": "linearized"}
    table = jaxsel.estimate(formula, **variance | options).table
    assert_allclose(table.estimate, estimates, rtol=1e-7)
    assert_allclose(table.se, errors, rtol=1e-6)


def test_svyquantile():
    table = jaxsel.estimate("RMT85 ~ 1", **DESIGN, statistic="quantile", quantiles=[0.25, 0.5, 0.75]).table
    expected = [[70, 61, 87, 6.505397715], [128, 92, 186, 23.519514817], [295, 220, 408, 47.039029635]]
    assert_allclose(table[["estimate", "lower", "upper", "se"]], expected)


def test_svyciprop_by_the_beta_method_and_the_design_effect():
    table = jaxsel.estimate("large + RMT85 ~ 1", **DESIGN, statistic="mean").table
    assert_allclose(table.loc["large", ["lower", "upper"]], [0.3288413394, 0.536040411])
    assert_allclose(table.deff["RMT85"], 1.014564763)


@pytest.mark.parametrize(
    ("response", "options", "total"),
    [
        ("REV84", {"lasso": 0.05}, 856184.7696),
        ("I(S82 > 45)", {"family": "binomial"}, 146.4917051),
        ("I(S82 > 45)", {"family": "binomial", "lasso": 0.03}, 148.8731404),
        ("I(S82 > 45)", {"family": "binomial", "lasso": 0.02, "ridge": 0.03}, 151.1012799),
    ],
)
def test_the_difference_estimator_on_svyglm_and_glmnet(response, options, total):
    result = jaxsel.estimate(f"{response} ~ P75 + CS82 + SS82 + ME84", **CALIBRATED, **options, variance="linearized")
    assert_allclose(result.table.estimate, total, rtol=1e-7)
