"""What a manager knows of one sequence."""

from __future__ import annotations

from dataclasses import dataclass

from ..specs.trees import Tree
from .mirror import PageList

NO_STATE = -1


@dataclass(eq=False, slots=True)
class LiveSequence(PageList):
    length: int = 0
    new: int = 0
    """How many of the tokens came with its last step, and can still be passed to `keep`."""
    tree: Tree | None = None
    """Of those tokens; None for a chain."""
    state: int = NO_STATE
    """It has one as long as it has tokens, if the caches have rings."""
    earliest: int = 0
    """The least length but 0 for which its state still holds all that is needed."""
    published: int = 0
    """The prefix cache's node under which it last published a state, or 0."""

    @property
    def settled(self) -> int:
        """Its leading tokens that follow each other: all, unless `keep` has yet to choose a branch."""
        return self.length - self.new if self.tree and not self.tree.is_chain else self.length
