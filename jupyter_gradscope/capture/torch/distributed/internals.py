"""Every private API of `torch.distributed` that we use."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.join import Join

from ....source.scopes import frames_from

Group = Any
Store = Any

#: (owner, attribute) of the functions that we wrap. The first is called with None at the end.
SET_DEFAULT_GROUP = (distributed_c10d, "_update_default_pg")
BROADCAST_MANY = (dist, "_broadcast_coalesced")
WAIT_FOR_WORK = (dist.Work, "wait")
SHADOW_OTHERS = (Join, "__exit__")
FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_state"

#: A group's methods, with their neutral names. The first argument is what they write.
COLLECTIVES = {
    method: name
    for name, methods in {
        "all_reduce": "allreduce allreduce_coalesced reduce",
        "all_gather": "allgather all_gather_single _allgather_base gather",
        "reduce_scatter": "reduce_scatter reduce_scatter_single _reduce_scatter_base",
        "all_to_all": "alltoall all_to_all_single alltoall_base",
        "broadcast": "broadcast scatter",
        "receive": "recv recv_anysource",
    }.items()
    for method in methods.split()
    if hasattr(dist.ProcessGroup, method)
}
#: Between two ranks. Gloo counts them among its collectives all the same.
MESSAGES = [(dist.ProcessGroup, name) for name in ("send", "recv", "recv_anysource")]
_COUNTING_BACK_ENDS = ("gloo", "nccl", "xccl", "ucc")


def default_store() -> Store:
    return distributed_c10d._get_default_store()


def collective_counts() -> dict[Group, int]:
    """For each group of several ranks, in an order that they share: its collectives so far."""
    return {
        group: group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        for group in list(distributed_c10d._world.pg_map)
        if group.size() > 1 and group.name() in _COUNTING_BACK_ENDS
    }


def accumulates(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether a call of the autograd engine is `backward` rather than `grad`."""
    return bool(options.get("accumulate_grad", arguments[6:7] == (True,)))


def fsdp_bookkeeping() -> list[tuple[object, str]]:
    """The methods in which FSDP moves parameters and gradients about."""
    module = sys.modules[FSDP_MODULE]
    names = ("unshard", "reshard", "post_backward", "finalize_backward")
    return [(module.FSDPState, "_lazy_init"), *((module.FSDPParamGroup, name) for name in names)]


def fsdp_gathering() -> tuple[object, str]:
    """The method that puts a module's whole parameters in the place of its shards."""
    return sys.modules[FSDP_MODULE].FSDPParamGroup, "wait_for_unshard"


def fsdp_freeing() -> tuple[object, str]:
    return sys.modules[FSDP_MODULE].FSDPParamGroup, "_to_sharded"


def is_fsdp_at_work(frame: FrameType) -> bool:
    """Its own collectives move nothing that the user's ops read."""
    callers = (caller.f_globals.get("__name__", "") for caller in islice(frames_from(frame), 8))
    return any(name.startswith(FSDP_MODULE.rpartition(".")[0]) for name in callers)


class Sharded(NamedTuple):
    module: nn.Module
    name: str
    #: What the optimizer updates, and what the ops read. The second has memory only then.
    shard: Tensor
    whole: Tensor


def gathered_parameters(group: Any) -> Iterator[Sharded]:
    for each in group.fsdp_params if group.is_unsharded else ():
        info = each._module_info
        yield Sharded(info.module, info.param_name, each.sharded_param, each._unsharded_param)
