"""Who proposes the actions, and the search that delivers the best network."""

from agents.delivery import Result
from agents.searching import search

__all__ = ["Result", "search"]
