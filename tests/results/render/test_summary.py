import pandas as pd

from jaxsel.results.charts.figures import Chart
from jaxsel.results.document import Document, Figure, Table
from jaxsel.results.render.report import Provenance, render_report
from jaxsel.results.render.summary import render_html_summary, render_text_summary

DATA = pd.DataFrame({"share": [0.25], "share_mcse": [0.02]}, pd.Index(["<x>"], name="term"))


def raise_if_called(*_):
    raise AssertionError("The summary built a report-only part.")


def test_summary_omits_empty_and_report_only_parts():
    document = Document(
        title="Title",
        finding=["First.", "", "Second."],
        warnings=["", "Warning."],
        sections={
            "Terms": [None, Table(DATA, "Caption.", transform=raise_if_called), raise_if_called],
            "Charts": [Figure(Chart(raise_if_called), "Caption.")],
        },
        methods=raise_if_called,
    )
    assert render_text_summary(document).splitlines() == [
        *("First. Second.", "", "Warning.", ""),
        *("Terms:", "term  share  share_mcse", "<x>    0.25        0.02"),
    ]
    markup = render_html_summary(document)
    assert "<td>&lt;x&gt;</td>" in markup
    assert "Charts" not in markup


def test_report_builds_deferred_parts_and_omits_absent_charts():
    table = Table(DATA, "Caption.", {"share": "Share"}, percent_columns=["share"])
    document = Document(
        title="Title",
        finding=["Finding."],
        sections={"Terms": [lambda: ["Deferred.", table]], "Charts": [Figure("absent", "Caption.")]},
        methods=lambda: ["We used AIC (Akaike, 1974)."],
    )
    markup = render_report(document, {}, Provenance(None, None, "")).decode()
    for expected in ("<p>Deferred.</p>", ">Share</th>", ">25% ± 2</td>", ">&lt;x&gt;</td>", "<h2>References</h2>"):
        assert expected in markup
    assert "Charts" not in markup
