"""From a network to its groups: export once, then one rule for each family of operators."""
