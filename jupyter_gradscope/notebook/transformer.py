"""Turns `%%gradcheck` or `%%gradwatch` into one call on the cell's first line.

IPython then runs the body as it runs any cell. A true cell magic would have to imitate that: the
last expression, `await`, the traceback, the failed status and the line numbers.
"""

from __future__ import annotations

import re
import textwrap

from IPython.core.inputtransformer2 import cell_magic

#: The shell's attribute that the call goes to while the extension is loaded.
ENTRY = "_gradcheck"

_MAGIC = re.compile(r"\s*%%(gradcheck|gradwatch)(?:\s+(.*?))?\s*")


class InlineMagic:
    #: Keeps this out of the terminal's test for complete input, which must see the `%%`.
    has_side_effects = True

    def __call__(self, lines: list[str]) -> list[str]:
        first = next((n for n, line in enumerate(lines) if line.strip()), None)
        found = None if first is None else _MAGIC.fullmatch(lines[first])
        if first is None or found is None or not "".join(lines[first + 1 :]).strip():
            return lines
        body = lines[first + 1 :]
        code = next(n for n, line in enumerate(body) if line.strip())
        if body[code][0].isspace():
            body = textwrap.dedent("".join(body)).splitlines(keepends=True)
        if body[code].startswith("%%"):
            inner = self(body)
            body = cell_magic(body[code:]) if inner is body else inner  # type: ignore[no-untyped-call]
        return [f"get_ipython().{ENTRY}({found[1]!r}, {found[2] or ''!r})\n", *body]
