"""The kvstores whose devices hold different parts of the model. Each is named for its layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvproof.guest import KVStore, Trainer
from kvproof.guest.drivers.torch import expert_parallel, flat, pipeline, tensor_parallel
from kvproof.guest.drivers.torch.parallel import Parallel, SequenceParallel
from kvproof.guest.drivers.torch.spmd import Spmd
from kvproof.guest.layout import REST


def _left_to(kvstore: str, *features: str) -> dict[str, str]:
    return dict.fromkeys(features, f"this layout adds nothing to what {kvstore} shows of it")


_IN_STAGES = {
    "uneven_batches": "a schedule is bound to one shape of batch",
    "skip_nonfinite": "a GradScaler sees only its own rank's stages",
}
_IN_FSDP1 = {
    "multi_precision": "the driver does not use FSDP1's MixedPrecision",
    "unused": "FSDP1 makes up the gradients of unused parameters unit by unit",
    "common_start": "the driver does not use FSDP1's sync_module_states, which needs a GPU",
}
_BY_SCHEDULE = ("counter", "evaluation_pass", "losses")


def kvstores(fsdp2: KVStore) -> dict[str, KVStore]:
    fsdp2 = replace(fsdp2, entry_points={}, settings={}, lacks={**fsdp2.lacks, **_left_to("ddp", "probe", "setting")})

    def composed(
        axes: Mapping[str, int],
        tunings: Sequence[str] = (),
        loads: Sequence[str] = (),
        lacks: Mapping[str, str] | None = None,
        trainer: type[Trainer] = Parallel,
    ) -> KVStore:
        lacks = {
            **fsdp2.lacks,
            **_left_to("fsdp2", "fit", "common_start", "empty_batches", "unused", "multi_precision"),
            **(_IN_STAGES if "pipeline" in axes else {}),
            **({"experts": "torch has no tensor-parallel style for experts"} if "tensor" in axes else {}),
            **(lacks or {}),
        }
        if axes.keys() <= {"tensor", "pipeline"} or trainer is Spmd:  # there torch's loss is that of the whole batch
            del lacks["loss"]
        pieces = 2 * axes.get("pipeline", 0) or 1
        return replace(
            fsdp2, trainer=trainer, axes=axes, tunings=tunings, loads=loads, lacks=lacks, batch_multiple=pieces
        )

    staged = _left_to("pp2", *_BY_SCHEDULE)
    return {
        "fsdp1": replace(
            fsdp2, trainer=flat.Flat, tunings=flat.TUNINGS, loads=["fsdp2"], lacks={**fsdp2.lacks, **_IN_FSDP1}
        ),
        "hsdp": replace(
            fsdp2,
            axes={"data": REST, "shard": 2},
            tunings=["scatter_every_pass"],
            loads=["fsdp2-tp2"],
            lacks={**fsdp2.lacks, **_left_to("fsdp2", "fit", "losses")},
        ),
        "dtensor2": composed(
            {"data": 2},
            loads=["sp"],
            lacks=_left_to("ddp", "separate_parameters", "experts", "counter", "tied", "evaluation_pass"),
            trainer=Spmd,
        ),
        "tp2": composed({"tensor": 2}, tensor_parallel.TUNINGS, ["fsdp2"]),
        "sp": composed(
            {"tensor": REST},
            ["prepared_layouts+dtensor_outputs"],
            ["pp2"],
            _left_to("tp2", "separate_parameters", "counter", "evaluation_pass"),
            SequenceParallel,
        ),
        "pp2": composed({"pipeline": 2}, (*pipeline.TUNINGS, "scale_grads"), ["tp2"]),
        "pp4": composed({"pipeline": 4}, pipeline.TUNINGS, lacks=_left_to("pp2", "separate_parameters", *_BY_SCHEDULE)),
        "ep2": composed({"expert": 2}, expert_parallel.TUNINGS, ["fsdp2"], _left_to("fsdp2", "separate_parameters")),
        "fsdp2-tp2": composed({"shard": REST, "tensor": 2}, ["wide_reduction"], ["fsdp2"], trainer=SequenceParallel),
        "fsdp2-ep2": composed({"shard": REST, "expert": 2}, lacks=_left_to("fsdp2", "separate_parameters", "losses")),
        "ddp-pp2": composed(
            {"data": REST, "pipeline": 2},
            ["interleaved", "zero_bubble", "gpipe+find_unused", "looped_bfs+find_unused"],
            lacks=staged,
        ),
        "fsdp2-pp2": composed(
            {"shard": REST, "pipeline": 2},
            ["interleaved", "zero_bubble", "zbv+one_group", "dualpipev+keep_after_forward", "gpipe+wide_reduction"],
            ["fsdp2"],
            staged,
        ),
        "tp2-pp2": composed({"tensor": 2, "pipeline": 2}, ["zero_bubble"], lacks=staged),
        "fsdp2-tp2-pp2": composed({"shard": REST, "tensor": 2, "pipeline": 2}, ["interleaved"], ["fsdp2-tp2"], staged),
    }
