"""The plan that a search starts from: measured sensitivities, and a greedy allocation of the budget."""
