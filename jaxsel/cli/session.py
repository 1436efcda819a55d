"""Run one command: read its tables, call its entry point, and write the result."""

__lazy_modules__ = ["jaxsel._inputs.problem_options", "jaxsel.cli.distributed", "jaxsel.cli.serialization"]

import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pandas as pd
from typer import Option

import jaxsel
from jaxsel._core.errors import InputError
from jaxsel._inputs.problem_options import ProblemOptions
from jaxsel._io.json_data import to_json_compatible
from jaxsel._io.read import TableFile
from jaxsel.cli import serialization
from jaxsel.cli.distributed import distributed_context
from jaxsel.cli.introspection import EntryPoint, Keyword
from jaxsel.cli.options import parse_design, parse_option
from jaxsel.cli.output import validate_output_paths, write_outputs
from jaxsel.datasets import EXAMPLES
from jaxsel.results.base import Result
from jaxsel.results.render.summary import render_text_table

PENALTY_PATH = Keyword("penalty_path", Sequence[float], "Penalties at which to repeat the vote, such as 0.5,1,2,4.")
"""An option of each command whose result has a method of this name."""

POPULATION_SHEET = Keyword("population_sheet", str, "The population's sheet, if it differs from --sheet.")
"""An option of each command that has the keyword `population`."""

_FILE_KEYWORDS = ("population", "posterior", "validation")


class Invocation(NamedTuple):
    """The arguments that depend on the command.

    Attributes:
        entry_point: The function to call.
        file: The path of the table, or the name of an example.
        formula: The formula, if provided.
        options: Each provided option, with a flag's boolean or the text of each occurrence.
        weights_out: The path to which to write the sample with its weights.
    """

    entry_point: EntryPoint
    file: str
    formula: str | None
    options: list[tuple[Keyword, Any]]
    weights_out: Path | None

    def get_texts(self, *keyword_names: str) -> list[str]:
        """Return the text of every occurrence of the named options."""
        return [text for keyword, texts in self.options if keyword.name in keyword_names for text in texts]


def _is_example(file: str) -> bool:
    return not Path(file).is_file() and file in EXAMPLES


def _is_count(file: str) -> bool:
    return file.isdecimal() and not Path(file).is_file()


def _is_population_literal(text: str) -> bool:
    """Whether `text` is a size or totals, such as 900 or N=900,x=12.5, and not an existing path."""
    return re.fullmatch(r"(.+= *-?)?[\d.]+([eE][-+]?\d+)?", text) is not None and not os.path.exists(text)


def _resolve_formula(file: str, formula: str | None) -> str:
    if formula is not None and "~" in file and "~" not in formula:
        raise InputError(f"The formula {formula!r} has no ~. Give the file first, and then the formula.")
    if formula is None and not _is_example(file):
        examples = ", ".join(EXAMPLES)
        raise InputError(f"Give a formula after '{file}', such as \"y ~ .\", or name an example: {examples}.")
    return EXAMPLES[file].formula if formula is None else formula


def _find_referenced_columns(text: str, columns: Collection[str]) -> list[str]:
    """Return the `columns` that occur in `text` as whole words."""
    return [name for name in columns if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", text)]


@dataclass
class Session:
    """The options that all commands share. Each field is one option."""

    encoding: Annotated[str | None, Option(help="The text encoding, such as cp1252, if it is not UTF-8.")] = None
    decimal: Annotated[str | None, Option(help="The decimal mark, if it is ambiguous in the file.")] = None
    sheet: Annotated[str | None, Option(help="The sheet of a workbook, or the file in a zip archive.")] = None
    labels: Annotated[bool, Option(help="--no-labels reads a Stata, SPSS or SAS file's codes as numbers.")] = True
    as_json: Annotated[bool, Option("--json", help="Print only the result, as JSON.")] = False
    out: Annotated[
        Path | None, Option(help="Write the table as .csv, .tsv, .parquet or .json, or every table as .xlsx.")
    ] = None
    plot: Annotated[Path | None, Option(help="Write the charts as .png, .pdf or .svg.")] = None
    report: Annotated[Path | None, Option(help="Write an .html report: finding, figures, tables, methods.")] = None
    distributed: Annotated[bool, Option(help="Run as one process of a Slurm, MPI or TPU job.")] = False
    coordinator: Annotated[str | None, Option(help="HOST:PORT of process 0, to connect hosts manually.")] = None
    processes: Annotated[int | None, Option(help="The number of processes.")] = None
    process_id: Annotated[int | None, Option(help="The index of this process, from 0.")] = None

    def run(self, invocation: Invocation) -> None:
        """Validate the output paths, compute the result, and write it."""
        with self._create_process_context() as is_primary_process:
            self._run_invocation(invocation, is_primary_process)

    def _run_invocation(self, invocation: Invocation, is_primary_process: bool) -> None:
        entry_point, file, formula, _, weights_out = invocation
        requested_paths = {"out": self.out, "weights-out": weights_out, "plot": self.plot, "report": self.report}
        output_paths = {option: path.expanduser() for option, path in requested_paths.items() if path}
        validate_output_paths(output_paths, [file, *invocation.get_texts(*_FILE_KEYWORDS)])

        formulas = [_resolve_formula(file, formula)] if entry_point.takes_formula else []
        is_predictor_count = entry_point.function.__name__ == "compare" and _is_count(file)
        table: Any = int(file) if is_predictor_count else self._read_table(file)
        keywords = self._parse_keywords(invocation, [] if is_predictor_count else list(table))
        if isinstance(keywords.get("posterior"), str):
            shared_names = (*ProblemOptions.list_names(), "engine", "seed")
            average_keywords = {name: value for name, value in keywords.items() if name in shared_names}
            keywords["posterior"] = jaxsel.average(formulas[0], table, **average_keywords)
        penalties = keywords.pop(PENALTY_PATH.name, None)
        result = entry_point.function(*formulas, table, **keywords)
        extra_tables = {} if penalties is None else {PENALTY_PATH.name: result.penalty_path(penalties)}

        def serialize_weights(suffix: str) -> bytes:
            raw_sample = table if _is_example(file) else self._open_file(file).read(True)
            used_columns = _find_referenced_columns(" ".join([*formulas, str(keywords.get("weights"))]), list(table))
            return serialization.serialize_weights(result, raw_sample, table, used_columns, suffix)

        serializers: dict[str, Callable[[str], bytes]] = {
            "out": partial(serialization.serialize_result, result, extra_tables),
            "weights-out": serialize_weights,
            "plot": partial(serialization.serialize_charts, result),
            "report": lambda _: serialization.serialize_report(result, extra_tables.get(PENALTY_PATH.name)),
        }
        files = {path: partial(serializers[option], path.suffix.lower()) for option, path in output_paths.items()}
        write_outputs(self._format_result(result, extra_tables), files, is_primary_process)

    def _create_process_context(self) -> AbstractContextManager[bool]:
        """Return a context that connects to any other processes, and yields whether this is process 0."""
        cluster = self.coordinator, self.processes, self.process_id
        if not self.distributed and cluster == (None,) * 3:
            return nullcontext(True)
        return distributed_context(*cluster)

    def _open_file(self, file: str) -> TableFile:
        return TableFile(file, self.encoding, self.decimal, self.sheet, self.labels)

    def _read_table(self, file: str) -> pd.DataFrame:
        """Read `file`, or load the example of that name if no such file exists."""
        return EXAMPLES[file].load() if _is_example(file) else self._open_file(file).read()

    def _parse_keywords(self, invocation: Invocation, columns: list[str]) -> dict[str, Any]:
        session = replace(self, sheet=[self.sheet, *invocation.get_texts(POPULATION_SHEET.name)][-1])
        return {
            keyword.name: session._parse_value(invocation.entry_point, keyword, texts, columns)
            for keyword, texts in invocation.options
            if keyword is not POPULATION_SHEET
        }

    def _parse_value(self, entry_point: EntryPoint, keyword: Keyword, texts: Any, columns: list[str]) -> Any:
        if isinstance(texts, bool):
            return texts
        if keyword.name == "posterior":
            is_average = texts[-1] == "average" and not Path("average").is_file()
            return texts[-1] if is_average else dict(self._read_table(texts[-1]).items())
        if keyword.name == "validation":
            return self._read_table(texts[-1])
        if keyword.name == "designs":
            designs = dict(parse_design(text, entry_point.keywords, columns) for text in texts)
            if len(designs) < len(texts):
                raise InputError("Two --designs have the same label. Each label must be unique.")
            return designs
        if keyword.name == "population":
            margins = [
                parse_option(keyword, [text], ()) if _is_population_literal(text) else self._read_table(text)
                for text in texts
            ]
            return margins if len(margins) > 1 else margins[0]
        return parse_option(keyword, list(texts), columns)

    def _format_result(self, result: Result, extra_tables: dict[str, pd.DataFrame]) -> str:
        if self.as_json:
            return json.dumps(result.to_dict() | to_json_compatible(extra_tables), indent=2)
        return "\n\n".join([repr(result), *map(render_text_table, extra_tables.values())])
