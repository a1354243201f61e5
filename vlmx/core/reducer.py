"""The seam for a method that drops visual tokens after the tower."""

from abc import ABC, abstractmethod
from typing import Any

from vlmx.core.construction import Constructed
from vlmx.core.records import Visual


class Reducer(Constructed, ABC):
    @abstractmethod
    def keep(self, visual: Visual) -> Any:
        """True where a token is kept, as a NumPy or torch array of [steps, block rows, block columns]."""
