"""The HTML report of an evaluation."""

REPORT_FILE = "index.html"
