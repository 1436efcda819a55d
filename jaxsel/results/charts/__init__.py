"""Charts of labelled tables. Nothing here knows where a table came from."""
