"""What the user allows: the budget, bounds on preserve ratios, and the rounding of widths."""
