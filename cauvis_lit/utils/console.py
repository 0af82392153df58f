"""The terminal. Results go to standard output; progress and warnings go to standard error."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

# Names of users' files and classes are printed as they are, never read as markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def progress_bar(enabled: bool = True) -> Progress:
    """Progress bars that appear only on a terminal, and are erased at the end."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(
        *columns,
        console=err,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (enabled and err.is_terminal),
    )
