"""Expressions of the language, with equal ones shared."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from typing import NamedTuple, NewType

import torch

Value = NewType("Value", int)

_SYMBOLS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.USub: "negative",
    ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
    ast.And: "and", ast.Or: "or", ast.Not: "not",
}  # fmt: skip


class Input(NamedTuple):
    """An input of the epilogue. `name` is a wish: it may be taken, or not be a name in the language."""

    name: str
    axes: tuple[str, ...] = ()
    default: float | None = None
    dtype: torch.dtype | None = None  # of the real tensor, if there is one yet


class Node(NamedTuple):
    """An operator, a function, the `half` of a pair, or a leaf: `number`, `input`, `product` or `cols`."""

    op: str
    operands: tuple[Value, ...] = ()
    detail: str | int | None = None  # a number's text, which half, or what sets an input or a `uniform` apart


class Graph:
    """Operands come before their users."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[Value, Input] = {}
        self._known: dict[Node, Value] = {}
        self._without_gradient: set[Value] = set()
        self._one = self.number(1)

    def number(self, number: float) -> Value:
        if math.isnan(number):
            return self.apply("*", self.number(0), self.number(math.inf))
        if math.copysign(1, number) < 0:
            return self.apply("negative", self.number(-number))
        return self.add(Node("number", detail=repr(float(number)).removesuffix(".0")))

    def input(self, declared: Input) -> Value:
        value = self.add(Node("input", detail=len(self.nodes)))
        self.inputs[value] = declared
        return value

    def apply(self, op: str, *operands: Value) -> Value:
        if op == "*" and operands[0] == self._one:
            return operands[1]
        if op in ("*", "/") and operands[1] == self._one:
            return operands[0]
        if op == "detach" and operands[0] in self._without_gradient:
            return operands[0]
        return self.add(Node(op, operands, len(self.nodes) if op == "uniform" else None))

    def add(self, node: Node) -> Value:
        if node not in self._known:
            self._known[node] = value = Value(len(self.nodes))
            self.nodes.append(node)
            is_constant = node.op not in ("input", "product") and self._without_gradient.issuperset(node.operands)
            if is_constant or node.op == "detach":
                self._without_gradient.add(value)
        return self._known[node]

    def evaluate(self, formula: str, lookup: Callable[[str], Value]) -> Value:
        """Adds an expression of the language, which Python's parser can read. `lookup` gives its names a value."""

        def visit(tree: ast.expr) -> Value:
            match tree:
                case ast.Constant(int() | float() as number):
                    return self.number(number)
                case ast.Name("inf"):
                    return self.number(math.inf)
                case ast.Name("cols"):
                    return self.add(Node("cols"))
                case ast.Name(name):
                    return lookup(name)
                case ast.Call(ast.Name(name), operands):
                    return self.apply(name, *map(visit, operands))
                case ast.UnaryOp(op, operand):
                    return self.apply(_SYMBOLS[type(op)], visit(operand))
                case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) | ast.BoolOp(op, [left, right]):
                    return self.apply(_SYMBOLS[type(op)], visit(left), visit(right))
            raise SyntaxError(f"`{formula}` is not an expression of the language")

        return visit(ast.parse(formula, mode="eval").body)
