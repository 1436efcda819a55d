import html
import pickle
import re

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.results.charts.figures import render_charts
from jaxsel.results.charts.kinds import shorten_labels
from jaxsel.results.render import report

HALD = jaxsel.datasets.hald()
UNITS = jaxsel.datasets.mu284().assign(size=lambda units: np.where(units.P85 > 20, "large", "small"))
SAMPLE = UNITS[::4].assign(w=4.0, area=lambda rows: np.where(np.arange(len(rows)) == 3, "alone", rows["size"]))
RNG = np.random.default_rng(0)
LONG_NAME_DATA = pd.DataFrame(RNG.normal(size=(120, 40)) * np.logspace(-2, 3, 40)).rename(
    columns=lambda j: f"{j} household income of the survey district in wave {j}, in thousands"
)
LONG_NAME_DATA["y"] = (LONG_NAME_DATA / LONG_NAME_DATA.std()).iloc[:, :12].sum(axis=1) + RNG.normal(size=120)

CASES = {
    "vote": (
        lambda: jaxsel.vote("y ~ .", HALD),
        ["The model with x1, x2 and x4 wins by Condorcet, Copeland and Borda", "x1 | 1.45 | 0.12 | 1.00 to 1.90"],
    ),
    "logistic vote": (
        lambda: jaxsel.vote("size ~ CS82 + SS82", UNITS, family="binomial", draws=200),
        ["size = small", "Odds ratio", "Fisher metric"],
    ),
    "no winner": (
        lambda: jaxsel.elect([[1, 2, 3], [2, 3, 1], [3, 1, 2]], rules="condorcet"),
        ["No candidate wins by Condorcet"],
    ),
    "select": (
        lambda: jaxsel.select("y ~ .", HALD, by_size=True),
        ["best by BIC keeps 2 of 4 candidate terms: x1 and x2", "x2 | 0.662 | 0.046 | 0.546 to 0.772 | <0.001"],
    ),
    "nothing kept": (lambda: jaxsel.select("x1 ~ 0 + x2", HALD, criterion=99), ["keeps 0 of 1 candidate term."]),
    "greedy": (lambda: jaxsel.select("y ~ .", HALD, search="forward"), ["add x4", "need not find the best"]),
    "refit": (lambda: jaxsel.average("y ~ .", HALD).fit(), ["Chosen as the median-probability model"]),
    "stability": (lambda: jaxsel.select("RMT85 ~ CS82 + P85", UNITS).stability(5), ["On 5 bootstrap samples"]),
    "long names": (
        lambda: jaxsel.select("y ~ .", LONG_NAME_DATA.iloc[:, [*range(14), 40]], n_best=3),
        ["Model 1 (12 terms)", "The key to the models' numbers"],
    ),
    "average": (lambda: jaxsel.average("y ~ .", HALD), ["x1 (98%) and x2 (76%)", "x1 + x2 | 2 | 45.8%"]),
    "poisson average": (
        lambda: jaxsel.average("RMT85 ~ CS82 + SS82", UNITS, family="poisson"),
        ["Rate ratio", "Standard errors are then too small"],
    ),
    "sampled logistic average": (
        lambda: jaxsel.average("size ~ CS82 + SS82", UNITS, family="binomial", method="sample"),
        ["sampled by independent draws", "reweighted by true deviances"],
    ),
    "calibrate": (
        lambda: jaxsel.calibrate("~ size", SAMPLE, population=UNITS, calibration="raking"),
        ["matches the population on size", "by raking"],
    ),
    "a domain without an error": (
        lambda: jaxsel.estimate("P85 ~ 1", SAMPLE, weights="w", statistic="mean", by="area"),
        ["leaves out 1 with no standard error", f"alone | {SAMPLE.P85.iloc[3]:.1f} | n/a | n/a", "A hollow dot"],
    ),
    "later table": (
        lambda: jaxsel.calibrate("~ P85", SAMPLE, population=UNITS).estimate("size + CS82", statistic="mean"),
        ["The share with size = large is estimated at", "to the population totals of P85", "calibrated.estimate("],
    ),
    "differences": (
        lambda: jaxsel.estimate("CS82 ~ 1", SAMPLE, weights="w", statistic="quantile", by="size", versus="small"),
        ["differs clearly from that for small in 1 of 1 comparison", "Woodruff"],
    ),
    "simulate": (
        lambda: jaxsel.simulate("RMT85 ~ P85", UNITS, n=30, criterion=[2, "bic"], replicates=20, variance="naive"),
        ["from the design weights alone", "whose true total is 69,605", "We drew 20 samples"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_report_has_finding_figures_and_references(name, monkeypatch):
    compute_result, expected_phrases = CASES[name]
    monkeypatch.setattr(report, "render_charts", lambda *_: b"")
    markup = compute_result().render_report().decode()
    text = html.unescape(re.sub("<[^>]*>", " ", re.sub("</td><td[^>]*>", " | ", markup.partition("</style>")[2])))
    for phrase in expected_phrases:
        assert phrase in text
    assert markup.index('class="finding"') < markup.index("<figure>") < markup.index("<h2>")
    assert not re.search(r"\bnan\b|<NA>|_mcse|mean_risk", text)
    citations = set(re.findall(r"\w+\.?, (?:\d{4}|n\.d\.)\)", text))
    assert len(citations) == len(re.findall(r" \((?:\d{4}|n\.d\.)\)\.", text))


@pytest.mark.filterwarnings("error::UserWarning")
def test_chart_layout_fits_forty_long_labels():
    result = jaxsel.select("y ~ .", LONG_NAME_DATA, search="backward", criterion="aic")
    assert render_charts(list(result.charts().values()), "png").startswith(b"\x89PNG")


def test_common_affixes_are_stripped_from_long_labels():
    labels = [f"Unified school district number {i} of the State of California" for i in (7, 12)]
    assert shorten_labels(labels) == ["...number 7...", "...number 12..."]


def test_report_shows_the_call_without_its_tables(tmp_path):
    result = jaxsel.select("y ~ .", HALD, weights=HALD.x2, force_in=("x1",))
    result.report(tmp_path / "r.html")
    call = "jaxsel.select(formula='y ~ .', data=<DataFrame>, weights=<Series>, force_in=['x1'])"
    assert html.escape(call) in (tmp_path / "r.html").read_text("utf-8")
    assert pickle.loads(pickle.dumps(result.call)) == result.call
    with pytest.raises(jaxsel.InputError, match="report format"):
        result.report(tmp_path / "data.csv")
