"""The built front end, which an install with `SKIP_JUPYTER_BUILDER=1` lacks."""

from pathlib import Path

SCRIPT = Path(__file__).with_name("static") / "widget.js"
STYLE = SCRIPT.with_suffix(".css")
PAGE_SCRIPT = SCRIPT.with_name("page.js")


def is_built() -> bool:
    return SCRIPT.is_file() and STYLE.is_file()


def licences() -> str:
    """Of the libraries in the scripts, which ask to go wherever their code does."""
    paths = sorted(SCRIPT.parent.glob("LICENSE-*"))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)
