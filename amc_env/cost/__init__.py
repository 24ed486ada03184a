"""Costs as functions of the widths, and limits on them."""
