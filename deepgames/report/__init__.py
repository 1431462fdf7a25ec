"""Figures and the HTML page, from run folders alone."""

from deepgames.report.page import write_report

__all__ = ["write_report"]
