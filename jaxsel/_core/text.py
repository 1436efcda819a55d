"""Splitting of text that may contain function calls and quoted names."""

import re

_TOKEN_PATTERN = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|\w+|.""")


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split text at each separator that is outside brackets and quotes, and strip the parts."""
    parts = [""]
    depth = 0
    for token in _TOKEN_PATTERN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
