"""What a run shows of itself: report.html, and logs for TensorBoard."""

from outgrow.llm.report.board import Board
from outgrow.llm.report.page import REPORT_FILE, Report

__all__ = ["REPORT_FILE", "Board", "Report"]
