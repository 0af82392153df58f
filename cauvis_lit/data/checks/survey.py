"""Gathers what `check` reports: counts, box sizes and every problem. Errors do not stop it."""

from typing import Any, NamedTuple

import numpy as np

from cauvis_lit.data.base import BaseDetectionData
from cauvis_lit.data.checks.problems import ERROR, Problem, by_kind
from cauvis_lit.data.checks.splits import quick_problems, slow_problems, training_name
from cauvis_lit.data.formats.any_format import NoTrainingSplit
from cauvis_lit.data.split import Split, Unusable
from cauvis_lit.errors import UserError

SIZES = {"small": 32**2, "medium": 96**2, "large": np.inf}  # COCO's limits of area, in pixels.


class Survey(NamedTuple):
    classes: list[str]
    splits: dict[str, Split]  # As far as they could be read.
    roles: dict[str, str]
    problems: list[Problem]

    @classmethod
    def of(cls, data: BaseDetectionData) -> "Survey":
        try:
            root, names, classes = data.opened_root(), data.domain_names(), data.classes
        except UserError as error:
            return cls([], {}, {}, _errors(error))
        train, splits, problems = training_name(names), {}, []
        for name in (train, *names):
            try:
                splits[name] = data.training_split if name == train else data.read_domain(name)
            except NoTrainingSplit as error:
                problems.append(Problem.remark(root, Problem.error(error).detail))
            except UserError as error:
                problems += _errors(error)
                if isinstance(error, Unusable) and error.split:
                    splits[name] = error.split
        if all(name in splits for name in names):
            vars(data)["domains"] = {name: splits[name] for name in names}  # For the plan.
        scored = {name: split for name, split in splits.items() if name != train}
        problems += quick_problems(splits.get(train), scored, classes)
        problems += (problem for split in splits.values() for problem in slow_problems(split))
        roles = dict.fromkeys(names, "test") | dict.fromkeys(data.unseen_names, "unseen")
        roles |= {train: "training"} | dict.fromkeys(names[:1], "source")
        ordered = [problem for some in by_kind(problems).values() for problem in some]
        return cls(classes, splits, roles, ordered)

    def as_dict(self) -> dict[str, Any]:
        return {
            "usable": all(problem.kind != ERROR for problem in self.problems),
            "classes": self.classes,
            "splits": {name: self._counts(name) for name in self.splits},
            "problems": [problem._asdict() for problem in self.problems],
        }

    def _counts(self, name: str) -> dict[str, Any]:
        split = self.splits[name]
        owners, boxes, labels, difficult = split.truth
        sides = boxes[:, 2:] - boxes[:, :2]
        sizes = np.searchsorted(list(SIZES.values()), sides.prod(1), side="right")
        by_class = np.bincount(labels, minlength=len(self.classes)).tolist()
        shorter = np.percentile(sides.min(1), [0, 50, 100]).tolist() if len(boxes) else [None] * 3
        shorter = [side and round(side, 1) for side in shorter]
        return {
            "role": self.roles[name],
            "images": len(split),
            "boxes": len(boxes),
            "empty_images": len(split) - len(np.unique(owners)),
            "ignored_boxes": int(difficult.sum()),
            "most_boxes": int(np.bincount(owners).max(initial=0)),
            "classes": dict(zip(self.classes, by_class, strict=True)),
            "other_classes": dict(split.other_classes),
            "sizes": dict(zip(SIZES, np.bincount(sizes, minlength=3).tolist(), strict=True)),
            "shorter_side": dict(zip(("least", "median", "most"), shorter, strict=True)),
        }


def _errors(error: UserError) -> list[Problem]:
    return list(error.errors) if isinstance(error, Unusable) else [Problem.error(error)]
