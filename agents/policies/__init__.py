"""The agents, which propose action lists and learn from their objectives."""
