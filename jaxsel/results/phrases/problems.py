"""The sentences that open a regression's summary: its formula, rows, family and weights."""

from typing import TYPE_CHECKING

from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel.results.phrases.common import include_if

if TYPE_CHECKING:
    from jaxsel._inputs.glm_problem import GlmProblem

_MODEL_NAMES = {
    "gaussian": "Linear regression",
    "binomial": "Logistic regression",
    "poisson": "Poisson regression with the log link",
}


def _describe_family(problem: "GlmProblem") -> str:
    description = _MODEL_NAMES.get(problem.family_name, f"The {problem.family_name} family")
    label = problem.formula.response_label
    if problem.event is not None:
        is_condition = label.startswith("I(") and problem.event == 1
        description += f", where the event is {label if is_condition else f'{label} = {problem.event}'}"
    elif problem.is_binomial:
        description += ", where the event is a success"
    if problem.observation_count == problem.rows:
        return f"{description}."
    unit = "number of trials" if problem.is_binomial else "total count of the table"
    return f"{description}. The n of a criterion is the {unit}, {problem.observation_count:,}."


def describe_problem(problem: Problem) -> str:
    """Describe the formula, the rows, the family and the weights."""
    dropped = include_if(problem.n_dropped, f" ({problem.n_dropped:,} dropped for a missing value or zero weight)")
    sentences = [f"{problem.formula.text}, on {problem.rows:,} rows{dropped}."]
    if is_glm(problem):
        sentences.append(_describe_family(problem))
    elif (((y := problem.cases.y) == y.min()) | (y == y.max())).all():
        sentences.append(
            'The response has two values and was fitted by least squares; family="binomial" fits a logistic model.'
        )
    if problem.frequencies is not None:
        sentences.append(f"The weights are frequencies, in {len(problem.frequencies):,} rows of the table.")
    return " ".join(filter(None, [*sentences, getattr(problem, "design_description", "")]))
