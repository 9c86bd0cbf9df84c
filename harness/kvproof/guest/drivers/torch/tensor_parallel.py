"""Splits a model's layers over a mesh with `parallelize_module`, and by `DTensor` where torch has no style."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor, parallel

from kvproof.guest import Setup
from kvproof.guest.drivers.torch.model import Weights

TUNINGS = ("dtensor_outputs", "other_axes", "prepared_layouts+foreach", "tied_first")


def distribute(module: Any, mesh: Any, placement: Any) -> None:
    """Make DTensors of a module's own parameters."""
    for key, weight in list(module.named_parameters(recurse=False)):
        split = distribute_tensor(weight.detach(), mesh, [placement])
        module.register_parameter(key, torch.nn.Parameter(split, weight.requires_grad))


def _compute_on(module: Any, mesh: Any, placement: Any) -> None:
    """Have a module take and give plain tensors, the same on all the mesh, and compute with DTensors."""
    distribute(module, mesh, placement)
    distribute_module(
        module,
        mesh,
        input_fn=lambda _, inputs, mesh: (DTensor.from_local(inputs[0], mesh, [Replicate()]), *inputs[1:]),
        output_fn=lambda _, output, mesh: output.full_tensor(),
    )


def _styles(form: str, tunings: Collection[str], *, sequence: bool, even: bool, keeps_logits: bool) -> list[Any]:
    """Return pairs of a path within a layer and its style. Only a DTensor knows the size of an uneven whole."""
    between = Shard(1) if sequence else Replicate()
    inner = {"use_local_output": even and "dtensor_outputs" not in tunings}
    outer = inner if sequence else {"use_local_output": True}
    turned = "other_axes" in tunings
    if form == "embedding":
        style = parallel.ColwiseParallel if turned else parallel.RowwiseParallel
        return [("", style(input_layouts=Replicate(), output_layouts=between, **outer))]
    if form == "head":
        style = parallel.RowwiseParallel if turned else parallel.ColwiseParallel
        logits = Shard(-1) if keeps_logits else Replicate()
        return [("", style(input_layouts=between, output_layouts=logits, use_local_output=not keeps_logits))]
    if form != "mlp":
        return [("", parallel.SequenceParallel(**outer))] if sequence and form != "counter" else []
    if "prepared_layouts" not in tunings:
        column = parallel.ColwiseParallel(input_layouts=between, **inner)
        return [("column", column), ("row", parallel.RowwiseParallel(output_layouts=between, **outer))]
    return [
        ("column", parallel.PrepareModuleInput(input_layouts=(between,), desired_input_layouts=(Replicate(),))),
        ("column", parallel.ColwiseParallel(**inner)),
        ("row", parallel.RowwiseParallel(use_local_output=False)),
        ("row", parallel.PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=between, **outer)),
    ]


def split(
    model: Weights, setup: Setup, numbers: Collection[int], mesh: Any, tunings: Collection[str], **options: bool
) -> None:
    """Split the layers of these numbers. `options` are `sequence` and `keeps_logits`."""
    network, ranks = setup.network, mesh.size()
    for number in numbers:
        module = model.layers[number]
        if network is None:
            _compute_on(
                module, mesh, Shard(module.weight.ndim - 1) if module.weight.shape[-1] >= ranks else Replicate()
            )
            continue
        lengths = [network.length, *(n for each in setup.parameters if each.role != "buffer" for n in each.start.shape)]
        form = network.layers[number].form
        styles = _styles(form, tunings, even=not any(length % ranks for length in lengths), **options)
        for path, style in styles:
            parallel.parallelize_module(module.get_submodule(path), mesh, style)
        if not styles and form != "counter":
            _compute_on(module, mesh, Replicate())
    for each in setup.parameters:  # a style gives each module a parameter of its own
        left = "tied_first" in tunings and network is not None and each.name in network.layers[-1].weights
        if each.tied_to and not left and {each.name, each.tied_to} <= model.places.keys():
            setattr(*model.places[each.name], getattr(*model.places[each.tied_to]))
