"""The agents: each acts in an environment, and learns from the transitions."""
