"""Scored models as figures with intervals, and as HTML, CSV and JSON."""
