"""Every use of Lightning's private APIs. Check this file when upgrading Lightning."""

import atexit
from collections.abc import Callable
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities import distributed
from lightning.pytorch.loggers import TensorBoardLogger


def move_loop_to(
    trainer: Trainer, step: int, steps_per_epoch: int, replay_end: Callable[[], None] | None
) -> None:
    """Make the next `fit` continue as if it had taken `step` steps. Call it in `on_fit_start`.

    With `replay_end`, what follows that step is still to do: the loop calls this function, and
    then validates and ends the epoch as usual. Lightning's own resume would skip that validation.
    """
    loop: Any = trainer.fit_loop.epoch_loop
    start = step - 1 if replay_end else step  # At `step`, the loop might think that it is done.
    epoch, batches_done = divmod(start, steps_per_epoch)
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.processed = epochs.completed = epoch
    optimizer_steps = loop.manual_optimization.optim_step_progress.total
    optimizer_steps.completed = loop._batches_that_stepped = start

    def first_advance(fetcher: Any) -> None:
        """The loop zeroes its batch counters when an epoch starts, so they are set after that."""
        del loop.advance
        fetcher.fetched = done = batches_done + step - start
        loop.batch_progress.increment_by(done, is_last_batch=done == steps_per_epoch)
        optimizer_steps.completed = step
        if replay_end:
            replay_end()
        else:
            loop.advance(fetcher)

    loop.advance = first_advance


def set_length(trainer: Trainer, max_steps: int, check_val_every_n_epoch: int) -> None:
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = -1, max_steps
    trainer.check_val_every_n_epoch = check_val_every_n_epoch


def ignore_hpc_checkpoints(trainer: Trainer) -> None:
    """Under SLURM, a stale `hpc_ckpt_1.ckpt` in the run's folder would replace the weights."""
    trainer._checkpoint_connector._user_managed = True


def continue_tensorboard_log(logger: TensorBoardLogger, version: int | str, step: int) -> None:
    """Append to an existing log, and hide what it holds after `step`."""
    logger._version, logger._kwargs["purge_step"] = version, step + 1


def launches_subprocesses(strategy: object) -> bool:
    """Whether this is DDP that runs the command again for each rank, and does not fork or spawn."""
    return getattr(strategy, "_start_method", None) == "popen"


def keep_ddp_buckets(strategy: Any) -> None:
    """Stop DDP from rebuilding its gradient buckets after the first step, as a side effect.

    On three or more ranks, the first step after a resume would otherwise sum in another order.
    """
    strategy._ddp_kwargs.setdefault("find_unused_parameters", True)


def skip_process_group_teardown() -> None:
    """Under NCCL, Lightning destroys the process group at exit, which waits for all ranks."""
    atexit.unregister(distributed._destroy_dist_connection)


def limit_threads_as_for_a_rank(ranks: int) -> None:
    distributed._set_num_threads_if_needed(ranks)
