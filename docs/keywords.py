"""Writes the section "Keywords" of docs/reference.md, from the text that `help` shows. A test holds the page to it."""

import inspect
import re
from pathlib import Path

import jaxlogreg as jlr
from jaxlogreg.interface.keywords import BY_TOPIC

PAGE = Path(__file__).resolve().with_name("reference.md")
FUNCTIONS = [jlr.fit, jlr.sweep, jlr.sweep_many, jlr.solve, jlr.fit_stream, jlr.bootstrap, jlr.fit_many]
PARAMETERS = {function.__name__: inspect.signature(function).parameters for function in FUNCTIONS}


def tables() -> str:
    lines = []
    for topic, keywords in BY_TOPIC.items():
        lines += [f"### {topic}", "", "| keyword and default | type | meaning | not in |", "| --- | --- | --- | --- |"]
        for name, keyword in keywords.items():
            lacking = ", ".join(f"`{function}`" for function, own in PARAMETERS.items() if name not in own)
            default = PARAMETERS["sweep"][name].default
            lines.append(f"| `{name}={default!r}` | {keyword.type} | {keyword.meaning} | {lacking} |")
        lines.append("")
    return "\n".join(lines) + "\n"


def updated(page: str) -> str:
    """Return the page with new tables, from its first third-level heading to the next section."""
    return re.sub(r"^### .*?(?=^## )", lambda _: tables(), page, count=1, flags=re.DOTALL | re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
