"""The data that the interactive panel is drawn from. Its front end is in `labextension/`.

The panel opens on a small summary and asks for the rest by key. Both are strict JSON made from a
report alone, so any transport can carry them. `labextension/src/panel/data.ts` gives their types.
"""

from .bundle import SCRIPT, STYLE, is_built
from .details import Details
from .encoding import Json
from .summary import answer_to, every_key, summarise

__all__ = ["SCRIPT", "STYLE", "Details", "Json", "answer_to", "every_key", "is_built", "summarise"]
