"""Run under torchrun by test_engines.py: an engine's MoE layer with our experts, against the same with its own."""

import os
import sys
from dataclasses import replace

import torch
import torch.distributed as dist
from activations import EXAMPLES
from ranks import leave
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional as F

from layers import FFN, GROUPS, HIDDEN, TOP, assert_near, with_gradients


def step(layer, dtype):
    """Each rank has its own tokens, and its own experts."""
    torch.manual_seed(dist.get_rank())
    x = torch.randn(3, 11, HIDDEN).to(DEVICE, dtype).requires_grad_()
    y, parameters = layer(x), list(layer.parameters())
    found = with_gradients(y[0] if isinstance(y, tuple) else y, [x, *parameters])
    assert [type(each) is DTensor for each in found[2:]] == [type(each) is DTensor for each in parameters]
    return [each.to_local() if isinstance(each, DTensor) else each for each in found]


def torchtitan():
    from torchtitan.distributed.utils import set_spmd_backend
    from torchtitan.models.common import config_utils as make
    from torchtitan.models.common.moe import GroupedExperts

    from in_torchtitan import Experts

    def built(kind):
        sizes = {"dim": HIDDEN, "num_experts": GROUPS}
        routed = make.make_routed_experts_config(
            **sizes, hidden_dim=FFN, top_k=TOP, param_init={}, comm_backend="standard"
        )
        layer = make.make_moe_config(
            num_experts=GROUPS,
            router=make.make_router_config(**sizes, top_k=TOP, gate_param_init={}),
            routed_experts=replace(routed, inner_experts=kind.Config(**sizes, hidden_dim=FFN)),
        ).build()
        torch.manual_seed(0)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
        experts = layer.to(DEVICE, torch.bfloat16).routed_experts.inner_experts
        assert type(experts) is kind
        for name, whole in list(experts.named_parameters()):
            experts.register_parameter(name, torch.nn.Parameter(distribute_tensor(whole, mesh, [Shard(0)])))
        layer.routed_experts.token_dispatcher.wire_meshes(ep_mesh=mesh)
        return layer

    set_spmd_backend("partial_dtensor")
    vars(torch.compiler).setdefault("_is_non_strict_tracing", lambda: False)  # its dispatcher expects a newer PyTorch
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    assert_near(*(step(built(kind), torch.bfloat16) for kind in (Experts, GroupedExperts)))


def megatron():
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules

    from in_megatron import experts_spec

    dtype, ranks = torch.float32 if DEVICE == "cpu" else torch.bfloat16, dist.get_world_size()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ranks)
    vars(moe_utils).setdefault("te_general_gemm", None)  # its router reads this even without Transformer Engine
    if DEVICE == "cpu":
        torch.cuda.current_device = lambda: "cpu"  # where its router and its collectives put their tensors
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=1,
        hidden_size=HIDDEN,
        moe_ffn_hidden_size=FFN,
        num_moe_experts=GROUPS,
        moe_router_topk=TOP,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="allgather" if DEVICE == "cpu" else "alltoall",  # which needs a CUDA stream
        expert_model_parallel_size=ranks,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        init_method_std=0.2,
        params_dtype=dtype,
        use_cpu_initialization=True,
    )
    torch.manual_seed(dist.get_rank())
    specs = experts_spec(), replace(experts_spec(), module=SequentialMLP, params={})
    ours, theirs = (MoELayer(config, MoESubmodules(spec), layer_number=1).to(DEVICE) for spec in specs)
    ours.load_state_dict(theirs.state_dict())
    assert_near(step(ours, dtype), step(theirs, dtype))


if __name__ == "__main__":
    sys.path.append(str(EXAMPLES))
    ENGINE, DEVICE = sys.argv[1:]
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    {"torchtitan": torchtitan, "megatron": megatron}[ENGINE]()
    leave()
