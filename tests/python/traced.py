"""Compares a traced function with the function itself, in float64."""

import copy

import torch
from torch import nn

import grouptile as gt
from layers import assert_near, dtype_on, with_gradients

COLS = 24


def product(device, width=COLS, rows=9):
    """Multiples of 1/4, so that many lie on a kink, and bf16 holds them all."""
    values = torch.arange(rows * width) * 23 % 57 / 4 - 7
    return values.view(rows, width).to(device, dtype_on(device)).requires_grad_()


def on(device, module):
    """With random parameters, of the type that the arithmetic has."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.25, 1.5)
    return module.to(device, torch.float64 if device == "cpu" else torch.float32)


def leaves_of(function):
    return list(function.parameters()) if isinstance(function, nn.Module) else []


def check(function, device, *, halves=False, width=COLS, act=None, pairs="halves"):
    """Values and gradients of `act`, which is `function` unless given. With `halves`, that takes gate and up."""
    c = product(device, 2 * width if halves else width)
    got = with_gradients(gt.apply(function if act is None else act, c, pairs=pairs), [c, *leaves_of(function)])
    wide = copy.deepcopy(function).double() if isinstance(function, nn.Module) else function
    exact = c.detach().double().requires_grad_()
    y = wide(*(half.clone() for half in exact.chunk(2, -1))) if halves else wide(exact.clone())
    expected = with_gradients(y.to(c.dtype), [exact, *leaves_of(wide)])
    assert_near(got, [theirs.to(ours.dtype) for ours, theirs in zip(got, expected, strict=True)])


def check_both_ways(function, device, **options):
    """The function as `act`, and its `gt.trace`."""
    check(function, device, **options)
    check(function, device, act=gt.trace(function), **options)


def body(function, **options):
    """The lines of the traced text between its braces."""
    return [line.strip() for line in str(gt.trace(function, **options)).strip().splitlines()[1:-1]]
