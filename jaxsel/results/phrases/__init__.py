"""Functions that build the sentences of documents from plain data."""
