"""`check`: reports what the data holds, and what is wrong with it."""

import json
import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from cauvis_lit.data import BaseDetectionData
from cauvis_lit.data.checks.problems import ERROR, Problem, by_kind, errors_among, printable
from cauvis_lit.data.checks.survey import SIZES, Survey
from cauvis_lit.errors import UserError
from cauvis_lit.training.data_settings import data_only
from cauvis_lit.training.machine import Machine
from cauvis_lit.training.plan import DEFAULT_CONFIG, Plan, keys_in
from cauvis_lit.training.planner import make_plan
from cauvis_lit.utils.console import err, out
from cauvis_lit.utils.outputs import OutputFolder
from cauvis_lit.visualization.contact_sheet import contact_sheet

_SHOWN = 8  # Files shown for each kind of problem, except errors. The JSON has them all.


def run(arguments: Namespace, overrides: list[str]) -> None:
    data, planner = _data_and_planner(arguments.config or [DEFAULT_CONFIG], overrides)
    if arguments.out and _in_data(arguments.out, data):
        raise UserError(f"{arguments.out}: --out is within the data, which is only ever read")
    survey = Survey.of(data)
    sheet = _draw(survey, data, arguments.out) if survey.splits else None
    found: dict[str, Any] = survey.as_dict() | {"contact_sheet": sheet and str(sheet)}
    can_train = found["usable"] and "training" in map(survey.roles.get, survey.splits)
    try:
        plan = planner() if can_train and not arguments.config else None
    except UserError as error:  # A GPU that cannot be used must not hide the report on the data.
        plan = None
        err.print(f"There is no plan: {error}")
    found["plan"] = plan and plan.as_json()
    if arguments.json:
        print(json.dumps(found, indent=1))
    elif survey.splits or survey.problems[1:]:
        for table in _tables(found["splits"], survey.classes) if survey.splits else ():
            out.print(table)
        _print_problems(survey.problems)
        if plan:
            out.print(plan.describe())
        if sheet:
            out.print(f"The contact sheet is {sheet}.")
    if errors := errors_among(survey.problems):
        more = f"\nThe data cannot be used: it has {len(errors):,} errors." if errors[1:] else ""
        raise UserError(f"{errors[0]}{more}")


def _data_and_planner(
    configs: list[str], overrides: list[str]
) -> tuple[BaseDetectionData, Callable[[], Plan]]:
    if data := data_only(configs, overrides):
        return data, lambda: make_plan(data, Machine.detect(), keys_in(overrides))
    from cauvis_lit.training.run_settings import plan_for  # Late, because these take seconds.
    from cauvis_lit.training.settings import Settings

    settings = Settings(configs, overrides)
    return settings.data(), lambda: plan_for(settings)


def _in_data(folder: Path, data: BaseDetectionData) -> bool:
    roots = [data.root, *data.added.values()]
    # Unresolved paths are compared too, because a link within the data leads to more data.
    return any(
        absolute(folder).is_relative_to(absolute(root))
        for root in filter(None, roots)
        for absolute in (Path.resolve, lambda path: Path(os.path.abspath(path)))  # noqa: PTH100
    )


def _draw(survey: Survey, data: BaseDetectionData, folder: Path | None) -> Path | None:
    """Saves the contact sheet. Failing to is an error only if the user named the folder."""
    chosen = folder or Path(f"check-{data.opened_root().resolve().name}")
    if _in_data(chosen, data):
        err.print("This folder is within the data, so there is no contact sheet; pass --out DIR.")
        return None
    try:
        output = OutputFolder(chosen, "check")
        name = output.free_name("contact_sheet.png")
        output.save_picture(name, contact_sheet(survey.splits, survey.classes))
    except UserError as error:
        if folder:
            raise
        err.print(f"There is no contact sheet: {error}")
        return None
    return chosen / name


def _tables(splits: Mapping[str, Any], classes: list[str]) -> list[Table]:
    counts = _table("split", ["role", "images", "empty", "boxes", "ignored", "most in one"])
    sizes = _table("box sizes", [*SIZES, "shorter side: least", "median", "most"])
    for name, row in splits.items():
        keys = "images", "empty_images", "boxes", "ignored_boxes", "most_boxes"
        counts.add_row(Text(name), row["role"], *_numbers(row[key] for key in keys))
        sizes.add_row(Text(name), *_numbers((row["sizes"] | row["shorter_side"]).values()))
    counts.add_section()
    totals = (sum(row[key] for row in splits.values()) for key in keys[:-1])
    counts.add_row("all", "", *_numbers(totals), style="bold")
    by_class = _table("class", splits)
    for name in classes:
        boxes = _numbers(row["classes"][name] for row in splits.values())
        by_class.add_row(Text(printable(name)), *boxes)
    return [counts, by_class, sizes]


def _table(first: str, others: Iterable[str]) -> Table:
    rest = (Column(Text(name), justify="right", overflow="fold") for name in others)
    return Table(Column(first, overflow="fold"), *rest, box=box.SIMPLE_HEAD, collapse_padding=True)


def _numbers(values: Iterable[float | None]) -> list[str]:
    return ["-" if value is None else f"{value:,.0f}" for value in values]


def _print_problems(problems: list[Problem]) -> None:
    for kind, some in by_kind(problems).items():
        total = sum(problem.number for problem in some)
        shown = some[:_SHOWN] if total and kind != ERROR else some
        out.print(kind.capitalize() + (f": {total:,}" if total else ":"), style="bold")
        out.print("\n".join(f"  {problem}" for problem in shown))
        if rest := len(some) - len(shown):
            out.print(f"  and {rest:,} more, which --json lists")
    if not problems:
        out.print("No problems were found.")
