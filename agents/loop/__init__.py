"""Running episodes and training the agent on them."""
