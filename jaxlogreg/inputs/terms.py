"""The text of a formula: which columns it reads and how, and which of R's habits would go wrong in it."""

import ast
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

_QUOTED = r"`([^`]+)`|Q\(\s*'([^']+)'\s*\)|Q\(\s*\"([^\"]+)\"\s*\)|'[^']*'|\"[^\"]*\""
_NAME = r"(?<![\w.])[^\W\d][\w.]*+(?!\s*(?:\(|=[^=]))"  # but not a function's, or a keyword's
_ALL_THE_REST = r"(?<![\w)\].])\.(?![\w.])"
_IN_PLACE_OF_RS = dict.fromkeys(["factor", "as_factor", "ordered"], "C(name)") | {
    "relevel": "C(name, contr.treatment(base=...))",
    "ns": "cr(name, df=3, constraints='center')",
    "offset": "the keyword offset='name', outside the formula",
    "sqrt": "np.sqrt(name)",
    "ifelse": "np.where(...)",
}


def names_in(text: str) -> list[str]:
    """Return the names that may be columns. formulaic's own list leaves out what is inside a spline."""
    quoted = [name for groups in re.findall(_QUOTED, text) for name in groups if name]
    bare = re.sub(_QUOTED, " ", text)
    roots = re.findall(r"(?<![\w.])([^\W\d]\w*)\.", bare)
    return list(dict.fromkeys([*quoted, *re.findall(_NAME, bare), *roots]))


def columns_used(text: str, available: list[str]) -> list[str]:
    if re.search(_ALL_THE_REST, re.sub(_QUOTED, "x", text)):
        return available
    named = set(names_in(text))
    return [name for name in available if name in named or as_python_reads(name) in named]


def categories_named(text: str) -> list[str]:
    """Return the names that stand alone inside C()."""
    return [names_in(inside)[0] for inside in re.findall(r"\bC\(\s*(`[^`]+`|Q\([^)]+\)|[^\W\d]\w*)\s*[,)]", text)]


def as_python_reads(name: str) -> str:
    """Return a name as it is inside a call, where the micro sign, for one, is the Greek letter."""
    return unicodedata.normalize("NFKC", name)


def with_keywords_quoted(text: str, columns: Collection[str]) -> str:
    """Return a formula in which a column such as `class` is Q('class') inside a call, where Python would stop at it."""
    in_call: list[bool] = []  # for each open bracket

    def quoted(token: re.Match[str]) -> str:
        if token[0].endswith(("(", "{")):
            in_call.append(token[0] != "(")
        elif token[0] in ")}":
            del in_call[-1:]
        elif any(in_call) and keyword.iskeyword(name := token[0].strip("`")) and name in columns:
            return f"Q({name!r})"
        return token[0]

    return re.sub(rf"{_QUOTED}|\w*\(|[{{)}}]|\w+", quoted, text)


def sides(text: str) -> tuple[str, str]:
    """Return (left, right). The left is empty if there is none."""
    masked = re.sub(_QUOTED, lambda quoted: " " * len(quoted[0]), text)
    for place in (tilde.start() for tilde in re.finditer("~", masked)):
        if sum(map(masked[:place].count, "({[")) == sum(map(masked[:place].count, ")}]")):
            return text[:place].strip(), text[place + 1 :].strip()
    return "", text


class Expression(NamedTuple):
    """A factor or a response as Python, in which each quoted column has a plain name."""

    tree: ast.expr
    quoted: dict[str, str]  # that name -> the column

    @classmethod
    def of(cls, text: str, known_names: Collection[str] = ()) -> "Expression":
        """Refuse what R would read in another way. `known_names` are the caller's own."""
        quoted: dict[str, str] = {}

        def plain(match: re.Match[str]) -> str:
            if match.lastindex is None:
                return match[0]
            quoted[name := f"_column{len(quoted)}"] = match[match.lastindex]
            return name

        code = re.sub(r"\bas\.factor\(", "as_factor(", re.sub(_QUOTED, plain, text))
        tree = ast.parse(code.strip(), mode="eval").body
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.BinOp)
                and isinstance(node.op, ast.BitXor)
                and not isinstance(node.left, ast.Compare)
            ):
                raise ValueError(f"inside a call ^ is Python's exclusive or: for a power write **, in {text}")
            if (function := called(node)) in _IN_PLACE_OF_RS and function not in known_names:
                raise ValueError(f"{text} is R's way: here it is {_IN_PLACE_OF_RS[function]}")
        return cls(tree, quoted)

    def column(self, node: ast.AST) -> str | None:
        """Return the name that a node is, if it is no more than one."""
        return self.quoted.get(node.id, node.id) if isinstance(node, ast.Name) else None

    def uses(self) -> Counter[tuple[str | None, str]]:
        """Count each name's uses, as (name, "category" inside C(), "truth" beside & | ~, or "other")."""
        ways: dict[ast.AST, str] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Call) and called(node) in ("C", "hashed") and node.args:
                ways[node.args[0]] = "category"
            elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
                ways |= dict.fromkeys([node.left, node.right], "truth")
            elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Invert):
                ways[node.operand] = "truth"
            elif isinstance(node, ast.Call):
                ways[node.func] = "function"
        uses = ((self.column(node), ways.get(node, "other")) for node in ast.walk(self.tree))
        return Counter((name, way) for name, way in uses if name and way != "function")


def called(node: ast.AST) -> str:
    """Return the name of the function that a node calls, or else an empty text."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
