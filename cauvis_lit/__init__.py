"""Train an object detector on one domain so that it holds up in others."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from os import PathLike

    from cauvis_lit.inference.predictor import Predictor


def load(
    checkpoint: "str | PathLike[str]", *overrides: str, config: str | None = None
) -> "Predictor":
    """Load a checkpoint's detector. Call the result with an image, a list of them or a batch.

    Args:
        checkpoint: A file written by `cauvis-lit fit` or by a Lightning Trainer.
        overrides: Settings as on the command line, such as `"--trainer.accelerator=cpu"`.
        config: Needed only if the detector has classes of your own.
    """
    from cauvis_lit.inference.predictor import Predictor  # Late, to keep `--help` fast.

    return Predictor.load(checkpoint, overrides, [config] if config else [])


def fit(
    root: "str | PathLike[str] | None" = None,
    *overrides: str,
    config: "str | PathLike[str] | list[str] | None" = None,
    **settings: Any,
) -> "Predictor":
    """Train or resume as `cauvis-lit fit` does, on one device, and return the best detector.

    Ctrl-C saves the run and raises KeyboardInterrupt. The same call then resumes it.

    Args:
        root: The data's folder, unless a config names it.
        overrides: Settings as on the command line, such as `"--trainer.max_epochs=3"`.
        config: A YAML file or a packaged config's name, or a list of them.
        settings: Keys as in a config, such as `trainer={"max_epochs": 3}` or `seed_everything=1`.
    """
    from cauvis_lit.notebook import as_overrides, fit_detector

    configs = config if isinstance(config, list) else [config] if config else []
    folder = [] if root is None else [f"--data.root={root}"]
    return fit_detector(list(map(str, configs)), [*folder, *overrides, *as_overrides(settings)])
