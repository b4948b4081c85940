"""Small batches, whose GEMMs are kernels of their own."""

import pytest
import torch

import grouptile as gt
from layers import assert_identical

pytestmark = pytest.mark.gpu

GROUPS, HIDDEN, FFN, TOP, TOKENS = 16, 512, 192, 4, 1000


def problem(**options):
    torch.manual_seed(0)
    layer = gt.nn.Experts(GROUPS, HIDDEN, FFN, device="cuda", dtype=torch.bfloat16, **options)
    tokens = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
    weights, ids = torch.rand(TOKENS, GROUPS, device="cuda").topk(TOP)
    return layer, (tokens, ids, weights)


@pytest.mark.parametrize("options", [{}, {"bias": True}, {"pairs": "interleave:1"}, {"precision": "mxfp8"}], ids=str)
def test_a_token_has_the_same_bits_alone_as_in_a_training_batch(options):
    layer, batch = problem(**options)
    trained = layer(*batch)
    assert trained.requires_grad
    with torch.inference_mode():
        for part in (slice(0, 1), slice(999, 1000), slice(5, 21), slice(100, 228), slice(100, 229)):
            assert_identical(layer(*(tensor[part] for tensor in batch)), trained[part])


def test_a_small_batch_may_send_every_row_to_one_expert():
    layer, (tokens, ids, weights) = problem()
    ids = torch.full_like(ids, GROUPS - 1)
    assert_identical(layer(tokens[:128], ids[:128], weights[:128]), layer(tokens, ids, weights)[:128])


@torch.no_grad()
def test_all_small_batches_share_one_set_of_kernels():
    layer, batch = problem()

    def keys(count):
        with gt.record() as launches:
            layer(*(tensor[:count] for tensor in batch))
        return [launch.key for launch in launches]

    assert keys(1) == keys(7) == keys(128) != keys(129) == keys(TOKENS)


@torch.no_grad()
def test_each_layer_of_a_graph_waits_for_the_one_before_it():
    layer, (tokens, ids, weights) = problem()

    def layers(tokens):
        for first in range(0, 60, 3):
            tokens = layer(tokens, ids[first : first + 3], 8 * weights[first : first + 3]).tanh_()
            tokens = layer(layer(tokens, ids[:3], 8 * weights[:3]), ids[3:6], weights[3:6]).sign_()
        return tokens

    given, graph = tokens[:3].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layers(given)
    for first in range(10):
        given.copy_(tokens[first : first + 3])
        graph.replay()
        assert result.any()
        assert_identical(result, layers(given))
