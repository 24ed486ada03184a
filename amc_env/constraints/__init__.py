"""The user's constraints: the budget, bounds on preserve ratios, and the rounding of widths."""
