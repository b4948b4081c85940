"""Writes a graph as the text of an epilogue."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .graph import Graph, Input, Node, Value

_RESERVED = ("epilogue", "schedule", "fn", "let", "out", "and", "or", "not", "pi", "inf", "cols")
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_LEVELS = [("or",), ("and",), ("not",), _COMPARISONS, ("+", "-"), ("*", "/"), ("negative",), ("**",)]
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops}
_ATOM = len(_LEVELS)
_STEMS = {"row_sum": "total", "row_mean": "mean", "row_max": "peak", "rsqrt": "scale", "uniform": "noise"}
_STEMS |= dict.fromkeys((*_COMPARISONS, "and", "or", "not"), "mask")
_LONGEST_OPERAND = 60  # characters; a longer one gets a `let`


class _Written(NamedTuple):
    text: str
    precedence: int = _ATOM

    def at_least(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class _Names:
    """Hands out names that hide nothing, and that the backward's `dNAME`s will not collide with."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*_RESERVED, *taken}

    def claim(self, wish: str) -> str:
        name = stem = _identifier(wish)
        count = 1
        while name in self._taken or f"d{name}" in self._taken:
            count += 1
            name = f"{stem}{count}"
        self._taken |= {name, f"d{name}"}
        return name


def _identifier(wish: str) -> str:
    name = re.sub(r"\W", "_", wish)[:200]
    return f"_{name}" if not name or name[0].isnumeric() else f"{name}_" if name in _RESERVED else name


def write(graph: Graph, result: Value, name: str, parameters: Sequence[str]) -> tuple[str, dict[Value, str]]:
    """The text, and the name of each input that it uses. `parameters` names the product, or else its two halves."""
    uses = Counter([result])
    for at in range(result, -1, -1):
        if at in uses:
            uses.update(graph.nodes[at].operands)
    live = {value: graph.nodes[value] for value in sorted(uses)}

    names = _Names(node.op for node in live.values() if node.operands or node.op == "uniform")
    inputs = {value: names.claim(declared.name) for value, declared in graph.inputs.items() if value in live}
    is_gated = len(parameters) == 2
    product = Input(names.claim("acc" if is_gated else parameters[0]), ("row", "2*col" if is_gated else "col"))
    output = names.claim("h")

    written = {value: _Written(name) for value, name in inputs.items()}
    halves: dict[Value, list[str]] = {}
    lines = []
    for value, node in live.items():
        if node.op in ("number", "cols", "product"):
            written[value] = _Written(product.name if node.op == "product" else str(node.detail or node.op))
        elif node.op == "half":
            if (pair := node.operands[0]) not in halves:
                halves[pair] = [names.claim(parameter) for parameter in parameters]
                lines.append(f"let {', '.join(halves[pair])} = {written[pair].text}")
            written[value] = _Written(halves[pair][node.detail == 1])
        elif node.op != "input":
            written[value] = expression = _expression(node.op, [written[operand] for operand in node.operands])
            is_negative_number = node.op == "negative" and live[node.operands[0]].op == "number"
            is_shared = uses[value] > 1 and not is_negative_number
            if value != result and (is_shared or len(expression.text) > _LONGEST_OPERAND):
                written[value] = _Written(names.claim(_stem(node, written)))
                lines.append(f"let {written[value].text} = {expression.text}")
    lines.append(f"out {output}[row, col] = {written[result].text}")

    declared = [product, *(graph.inputs[value]._replace(name=name) for value, name in inputs.items())]
    body = "".join(f"    {line}\n" for line in lines)
    return f"epilogue {_identifier(name)}({', '.join(map(_declaration, declared))}) {{\n{body}}}\n", inputs


def _expression(op: str, operands: Sequence[_Written]) -> _Written:
    if op not in _PRECEDENCE:
        return _Written(f"{op}({', '.join(operand.text for operand in operands)})")
    level = _PRECEDENCE[op]
    if len(operands) == 1:
        return _Written(("not " if op == "not" else "-") + operands[0].at_least(level + 1), level)
    left = operands[0].at_least(level + (op == "**" or op in _COMPARISONS))
    return _Written(f"{left} {op} {operands[1].at_least(level + 1)}", level)


def _stem(node: Node, written: dict[Value, _Written]) -> str:
    """`sigmoid_gate` for `sigmoid(gate)`, and `t` where nothing better suggests itself."""
    if node.op in _STEMS:
        return _STEMS[node.op]
    operand = written[node.operands[0]].text
    return f"{node.op}_{operand}" if node.op not in _PRECEDENCE and operand.isalpha() else "t"


def _declaration(declared: Input) -> str:
    axes = f"[{', '.join(declared.axes)}]" if declared.axes else ""
    default = "" if declared.default is None else f" = {float(declared.default)!r}".removesuffix(".0")
    return declared.name + axes + default
