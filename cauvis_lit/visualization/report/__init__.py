"""`report.html`: one page that needs no network and no script, and shows where a detector fails."""

from cauvis_lit.visualization.report.page import write_report

__all__ = ["write_report"]
