"""Renderers of a `Document`: the printed summary and the HTML report."""
