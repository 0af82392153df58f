"""Train an object detector on one domain so that it holds up in others."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    from cauvis_lit.inference.predictor import Predictor


def load(
    checkpoint: "str | PathLike[str]", *overrides: str, config: str | None = None
) -> "Predictor":
    """Load a checkpoint's detector. Call the result with a path, a PIL image or an RGB array.

    Args:
        checkpoint: A file written by `cauvis-lit fit` or by a Lightning Trainer.
        overrides: Settings as on the command line, such as `"--trainer.accelerator=cpu"`.
        config: Needed only if the detector has classes of your own.
    """
    from cauvis_lit.inference.predictor import Predictor  # Late, to keep `--help` fast.

    return Predictor.load(checkpoint, overrides, [config] if config else [])
