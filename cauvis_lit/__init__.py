"""Train an object detector on one domain so that it holds up in others."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from cauvis_lit.inference.predictor import Predictor


def load(checkpoint: "str | PathLike[str]", *words: str, config: str | None = None) -> "Predictor":
    """A checkpoint's detector, to call with a path, a PIL image or an RGB array.

    Args:
        checkpoint: Its file.
        words: Settings as on the command line, such as `"--trainer.accelerator=cpu"`.
        config: Needed only where the checkpoint names classes of your own.
    """
    from cauvis_lit.inference.predictor import (
        Predictor,  # Only now, so that `--help` comes at once.
    )

    return Predictor.load(checkpoint, words, [config] if config else [])
