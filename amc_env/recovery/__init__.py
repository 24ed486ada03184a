"""Which channels to keep, and how to win back what the others did."""
