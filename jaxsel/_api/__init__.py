"""The verbs: a formula and a table in, a labelled result out."""
