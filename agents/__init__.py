"""Who proposes the actions, and the search that delivers the best network."""

from typing import TYPE_CHECKING

from amc_env.lazy import on_first_use

if TYPE_CHECKING:
    from agents.delivery import Result
    from agents.searching import search
else:
    __getattr__, __dir__ = on_first_use(globals(), Result="delivery", search="searching")

__all__ = ["Result", "search"]
