"""The `rules` option of `elect` and `vote`."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxsel._core.errors import InputError, validate_choice
from jaxsel.voting.rules import DEFAULT_RULES, RULES, Rule

MAX_ALL_PAIRS_CANDIDATES = 1024
"""The candidate limit for a rule that reads all pairwise margins or, in a vote, needs all models listed."""

CONTENDERS_SUFFIX = "_among_contenders"

Rules = dict[str, Rule]


def _resolve_rule(value: Any) -> Rule:
    if isinstance(value, Rule):
        return value
    if callable(value):
        raise InputError(
            'Wrap a function in a Rule that names the tally attribute it reads, as in Rule("places", function).'
        )
    return RULES[validate_choice("rule", value, RULES)]


def parse_rules(rules: str | Rule | Iterable[str | Rule] | Mapping[str, Rule] | None) -> Rules:
    """Return the rules, keyed by their names in the result."""
    is_single = isinstance(rules, str | Rule) or callable(rules)
    items: Any = DEFAULT_RULES if rules is None else [rules] if is_single else rules
    if isinstance(items, Mapping) and all(isinstance(rule, Rule) for rule in items.values()):
        named_rules = dict(items)
    else:
        named_rules = {}
        for item in items:
            rule = _resolve_rule(item)
            if named_rules.setdefault(rule.name, rule) != rule:
                raise InputError(f"Two rules are named '{rule.name}'. Pass a mapping from names to rules.")
    if not named_rules:
        raise InputError(f"rules is empty. Name at least one of {', '.join(RULES)}.")
    return named_rules


def select_all_candidate_rules(rules: Rules) -> Rules:
    """Return the rules whose winners a `TopCandidateTally` can omit unless it lists all candidates."""
    return {name: rule for name, rule in rules.items() if rule not in DEFAULT_RULES}


def is_first_choice_only(rules: Rules) -> bool:
    """Return whether `rules` have the same winners among the first choices as among all candidates."""
    return not select_all_candidate_rules(rules) and {rule.reads for rule in rules.values()} <= {
        "first_votes",
        "runoff",
    }


def qualify_rule_names(rules: Rules) -> Rules:
    """Add `CONTENDERS_SUFFIX` to each rule whose winner among the contenders can differ from that among all subsets."""
    return {
        name if is_first_choice_only({name: rule}) else name + CONTENDERS_SUFFIX: rule for name, rule in rules.items()
    }


def check_candidate_limit(rules: Iterable[str], candidate_count: int) -> None:
    """Raise `InputError` if there are any `rules` and `candidate_count` exceeds `MAX_ALL_PAIRS_CANDIDATES`."""
    if candidate_count > MAX_ALL_PAIRS_CANDIDATES and (name := next(iter(rules), None)):
        raise InputError(
            f"The {name} rule compares all candidates at once, and accepts at most {MAX_ALL_PAIRS_CANDIDATES:,} "
            f"candidates; there are {candidate_count:,}. Omit that rule, or pass fewer models in candidates."
        )
