"""From a plan to a physically narrower network."""
