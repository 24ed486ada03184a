"""Choosing the plan to return once the episodes are over, and measuring the result."""
