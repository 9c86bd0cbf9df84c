"""Makes gloo do what NCCL does, for tensors on the CPU or on a card.

Every collective is an operator of torch's `c10d` library, whether the script, DDP, FSDP or a DTensor calls it. Each
gets a kernel here that runs before its own. Tensors on a card are copied to the host and back, so gloo never sees
one. A form that some release of gloo lacks, or gets wrong, is put together from those that all have. In both cases a
collective, but for a send or a receive, has finished when its call returns. Anything else goes to gloo as it is.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, Dict

import torch
import torch.distributed as distributed
from torch.distributed import distributed_c10d

from .patching import wrap
from .tensors import tensors_in, unwatched

Call = Dict[str, Any]  # an operator's arguments, by name and in order. The first is the one that it writes to, if any.
_AVERAGE = distributed.ReduceOp.AVG.value
_watchers: list[Callable[[str, Any], None]] = []


def _operator(name: str) -> Any:
    return getattr(torch.ops.c10d, name).default


def _start(name: str, call: Call) -> Any:
    """Call gloo with those of the arguments that the operator takes, and return its result."""
    operator = _operator(name)
    given = {each.name: call[each.name] for each in operator._schema.arguments if each.name in call}
    is_sparse = any(tensor.is_sparse for tensor in tensors_in(list(given.values())))
    key = torch._C.DispatchKey.SparseCPU if is_sparse else torch._C.DispatchKey.CPU
    return operator.redispatch(torch._C.DispatchKeySet(key), **given)


def _work(result: Any) -> Any:
    return distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def _run(name: str, call: Call, **arguments: Any) -> None:
    _work(_start(name, {"sparse_indices": None, "timeout": -1, **call, **arguments})).wait()


def _group(call: Call) -> Any:
    return distributed.ProcessGroup.unbox(call["process_group"])


def _lacks_average(call: Call) -> bool:
    """Some releases do not let Python read the reduction. Reducing nothing sends nothing, and shows a refusal."""
    if "reduce_op" not in call or (hasattr(call["reduce_op"], "op") and call["reduce_op"].op() != _AVERAGE):
        return False
    try:
        _run("allreduce_", call, tensors=[torch.empty(0, device="cpu")])
    except RuntimeError as error:
        return "AVG" in str(error)
    return False


def _reduce(name: str, call: Call, averages: bool) -> None:
    """With `averages`, sum and divide. A float16 is divided first, since NCCL's average does not overflow."""
    if not averages:
        return _run(name, call)
    size = _group(call).size()
    for tensor in call["tensors"]:
        if tensor.dtype == torch.float16:
            tensor /= size
    _run(name, call, reduce_op=torch.classes.c10d.ReduceOp())
    for tensor in call["tensors"]:
        if tensor.dtype != torch.float16:
            tensor.div_(size, rounding_mode=None if tensor.is_floating_point() else "trunc")


def _bytes(tensor: Any) -> Any:
    """gloo knows fewer dtypes than NCCL, which makes no difference where data is only moved."""
    return tensor.view(-1).view(torch.uint8)


def _fill(tensor: Any, content: Any) -> None:
    tensor.copy_(content.view(tensor.dtype).view(tensor.shape))


def _all_gather_flat(outputs: Any, inputs: Any, call: Call) -> None:
    for output, own in zip(tensors_in(outputs), tensors_in(inputs)):
        parts = [torch.empty_like(_bytes(own)) for _ in range(_group(call).size())]
        _run("allgather_", call, output_tensors=[parts], input_tensors=[_bytes(own)])
        _fill(output, torch.cat(parts))


def _all_gather_uneven(outputs: Any, inputs: Any, call: Call) -> None:
    for rank, output in enumerate(outputs[0]):
        content = _bytes(inputs[0] if rank == _group(call).rank() else output)
        _run("broadcast_", call, tensors=[content], root_rank=rank, root_tensor=0, asyncOp=False)
        _fill(output, content)


def _reduce_scatter(outputs: Any, inputs: Any, call: Call) -> None:
    """Some releases of gloo sum here, whichever reduction is asked for."""
    group = _group(call)
    for output, parts in zip(tensors_in(outputs), inputs if isinstance(inputs, list) else [inputs]):
        total = torch.cat([part.reshape(-1) for part in tensors_in(parts)])
        sizes = [part.numel() for part in parts] if isinstance(parts, list) else [output.numel()] * group.size()
        _reduce("allreduce_", {**call, "tensors": [total]}, _lacks_average(call))
        _fill(output, total.split(sizes)[group.rank()])


def _all_to_all(outputs: Any, inputs: Any, call: Call) -> None:
    sent, received = ([tensor.numel() * tensor.element_size() for tensor in each] for each in (inputs, outputs))
    own = torch.cat([_bytes(tensor) for tensor in inputs])
    content = own.new_empty(sum(received))
    _run("alltoall_base_", call, output=content, input=own, output_split_sizes=received, input_split_sizes=sent)
    for output, part in zip(outputs, content.split(received)):
        _fill(output, part.clone())


_COMPOSED = {
    "_allgather_base_": _all_gather_flat,
    "allgather_into_tensor_coalesced_": _all_gather_flat,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter,
    "reduce_scatter_tensor_coalesced_": _reduce_scatter,
    "alltoall_": _all_to_all,
}


def _composition(name: str, call: Call) -> Callable[[Any, Any, Call], None] | None:
    if name == "allgather_" and len({tensor.shape for tensor in tensors_in(call)}) > 1:
        own = call["output_tensors"][0][_group(call).rank()]
        return _all_gather_uneven if own.numel() == call["input_tensors"][0].numel() else None
    return _COMPOSED.get(name)


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    order = torch.preserve_format if value.is_sparse else torch.contiguous_format
    return value.detach().to("cpu", copy=True, memory_format=order)


def _copy_back(outputs: Any, results: Any) -> None:
    for output, result in zip(tensors_in(outputs), tensors_in(results)):
        with torch.inference_mode() if output.is_inference() else contextlib.nullcontext():
            (output if output.is_sparse else output.data).copy_(result)


def _in_place_of(name: str, outputs: Any, future: Any) -> Any:
    """Return what the operator would, with a piece of work that is done when the future is."""
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    return (outputs, work) if len(_operator(name)._schema.returns) > 1 else work


def _finish_later(work: Any, outputs: Any, results: Any, future: Any) -> None:
    """If the other end has died, this rank is left waiting, as it would be under NCCL."""
    work.wait()
    with unwatched():
        _copy_back(outputs, results)
    future.set_result(outputs)


def _kernel(name: str, *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip((each.name for each in _operator(name)._schema.arguments), args)), **kwargs}
    for watcher in _watchers:
        watcher(name.strip("_"), args)
    if not install.cache_info().currsize:
        return _start(name, given)
    # In some releases, gloo's threads cannot write to a tensor that was made in inference mode.
    with unwatched(), torch.inference_mode(False), torch.no_grad():
        composition = _composition(name, given)
        averages = not composition and _lacks_average(given)
        unfit = any(tensor.is_cuda or tensor.is_inference() for tensor in tensors_in(given))
        if not (composition or averages or name == "reduce_" or unfit):
            return _start(name, given)
        call = {key: _on_host(value) for key, value in given.items()}
        future: torch.futures.Future[Any] = torch.futures.Future()
        outputs, (results, inputs, *_) = args[0], call.values()
        if name in ("send", "recv_"):  # these must not block: both ends may send first, or receive first
            waiting = (_work(_start(name, call)), [] if name == "send" else outputs, results, future)
            threading.Thread(target=_finish_later, args=waiting, daemon=True).start()
            return _in_place_of(name, outputs, future)
        if composition:
            composition(results, inputs, call)
        else:
            _reduce(name, call, averages)
        if name != "reduce_" or call["root_rank"] == _group(call).rank():  # gloo leaves partial sums on the others
            _copy_back(outputs, results)
    future.set_result(tensors_in(outputs))
    return _in_place_of(name, outputs, future)


def _one_by_one(_: Callable[..., Any], p2p_op_list: list[Any]) -> list[Any]:
    """For tensors on a card, some releases ask the backend to fuse these, which gloo cannot."""
    works = [each.op(each.tensor, each.peer, each.group, each.tag) for each in p2p_op_list]
    return [work for work in works if work]


@functools.lru_cache(maxsize=None)
def _kernels() -> Any:
    """The kernels last as long as their library, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        package, _, name = full_name.partition("::")
        if package == "c10d" and "." not in name and str(_operator(name)._schema).rstrip(")").endswith("Work"):
            library.impl(name, functools.partial(_kernel, name), "BackendSelect")
    return library


def watch(watcher: Callable[[str, Any], None]) -> None:
    """Pass on the name and the arguments of each collective. That alone changes nothing in what gloo does."""
    _kernels()
    _watchers.append(watcher)


@functools.lru_cache(maxsize=None)
def install() -> None:
    _kernels()
    wrap(distributed_c10d, "batch_isend_irecv", _one_by_one, distributed)
    wrap(distributed.Work, "wait", lambda original, work, timeout=None: original(work))  # a future's takes no timeout
