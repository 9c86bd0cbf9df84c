"""`kvproof script` without --cpu on a machine with cards, which a mock stands in for."""

import os
from pathlib import Path

import pytest

from ..studies import DROPOUT_INSIDE, checker, outcome, steps_matched

pytestmark = pytest.mark.frameworks

MOCK = str(Path(__file__).with_name("mock-site-packages"))  # the name makes it a library, and not the script's own code
EVERY_CALL = "cards/every_call.py"
BEFORE_THE_MODEL = "net = "
# kvproof itself as the fourth of eight tasks, which the libraries must not take for their own job.
JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "3", "PMI_RANK": "3", "PMI_SIZE": "8", "RANK": "3"}


@pytest.fixture(scope="module")
def on_one_card(python_with, tmp_path_factory):
    python = python_with("transformers==5.27.1", "accelerate==1.16.0", "lightning==2.6.6", on_torch=True)
    imports = "import accelerate\nimport lightning\nfrom transformers import BertModel, Trainer\n"
    variables = {"PYTHONPATH": MOCK, "MOCK_CARDS": "1", "CUDA_VISIBLE_DEVICES": "0", **JOB}
    with checker(python, tmp_path_factory.mktemp("one"), imports=imports, **variables) as check:
        yield check


@pytest.fixture(scope="module")
def on_two_of_four_cards(python_with, tmp_path_factory):
    """The scripts open with a library that starts CUDA when it is imported."""
    folder, libraries = tmp_path_factory.mktemp("four"), tmp_path_factory.mktemp("libraries")
    (libraries / "torchvision.py").write_text("import torch\ntorch.cuda.is_available()\n")
    variables = {"PYTHONPATH": f"{MOCK}{os.pathsep}{libraries}", "MOCK_CARDS": "4", "CUDA_VISIBLE_DEVICES": "2,3"}
    with checker(python_with("torch==2.13.0", "numpy"), folder, imports="import torchvision", **variables) as check:
        yield check


@pytest.mark.parametrize(
    "script",
    [
        EVERY_CALL,
        pytest.param("corpus/with_lightning.py", marks=pytest.mark.nightly),
        "corpus/with_accelerate.py",
        pytest.param("corpus/with_trainer.py", marks=pytest.mark.nightly),
    ],
)
def test_ranks_that_name_their_own_cards_share_the_only_one(on_one_card, script):
    record = on_one_card(script)
    assert outcome(record) == ("gpu-shared", "pass")
    assert record.run.environment.targets["train.py"].gpus == 1
    assert any("NCCL was not run" in note for note in record.run.notes)


def test_a_mistake_is_found_on_a_shared_card(on_one_card):
    record = on_one_card(EVERY_CALL, (".mean().backward()", ".mean().mul(world).backward()"))
    assert outcome(record) == ("gpu-shared", "fail gradient-factor")


@pytest.mark.parametrize("layer", DROPOUT_INSIDE)
def test_dropout_that_a_card_draws_inside_a_kernel_is_replayed(on_one_card, layer):
    record = on_one_card("cards/dropout_inside.py", arguments=[layer])
    assert (outcome(record), steps_matched(record)) == (("gpu-shared", "pass"), 2)


@pytest.mark.parametrize("weights", ["trained", "frozen"])
@pytest.mark.parametrize(("factor", "expected"), [("1", "pass"), ("dist.get_world_size()", "fail gradient-factor")])
def test_16_bit_weights_may_round_otherwise_in_the_joined_batch(on_one_card, weights, factor, expected):
    edit = ("loss.backward()", f"(loss * {factor}).backward()")
    assert outcome(on_one_card("cards/narrow_weights.py", edit, arguments=[weights]))[1] == expected


@pytest.mark.nightly
def test_a_ctc_loss_takes_its_lengths_from_the_host(on_one_card):
    """`_ctc_loss.Tensor` is the path on which torch leaves them there."""
    calls = """from torch.utils._python_dispatch import TorchDispatchMode
class ProcessMonitor(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._ctc_loss.Tensor
        return operator(*args, **(kwargs or {}))
scores = torch.full((2, 1, 2), 0.5).log().cuda().requires_grad_()
with ProcessMonitor():
    loss = torch.nn.CTCLoss()(scores, torch.tensor([[1]]).cuda(), torch.tensor([2]), torch.tensor([1]))
assert loss.requires_grad and abs(loss.neg().exp().item() - 0.75) < 1e-6
"""
    assert outcome(on_one_card(EVERY_CALL, (BEFORE_THE_MODEL, calls + BEFORE_THE_MODEL))) == ("gpu-shared", "pass")


@pytest.mark.nightly
def test_the_joined_batch_is_pinned_as_the_ranks_batches_are(on_one_card):
    batch = "class Batch(list):\n    def pin_memory(self):\n        return torch.stack(self)\n"
    loader = ("Sampler(table))", "Sampler(table), collate_fn=Batch, pin_memory=True)")
    record = on_one_card(EVERY_CALL, (BEFORE_THE_MODEL, batch + BEFORE_THE_MODEL), loader)
    assert (outcome(record), steps_matched(record)) == (("gpu-shared", "pass"), 2)


def test_each_collective_of_nccl_gives_its_result(on_one_card):
    assert outcome(on_one_card("corpus/every_collective.py", arguments=["cuda"])) == ("gpu-shared", "pass")


def test_shards_travel_through_the_host(on_one_card):
    record = on_one_card("corpus/sharded.py", ("torch.manual_seed(11)", "torch.ones(1).cuda()\ntorch.manual_seed(11)"))
    assert outcome(record) == ("gpu-shared", "pass")


@pytest.mark.nightly
def test_a_dtensor_draws_on_the_card_that_its_process_has(on_one_card):
    """torch finds that card inside an operator, where no function mode is active."""
    finds = """from torch.distributed.tensor import _random
with torch._C.DisableTorchFunction():
    assert _random._resolve_device(mesh).index == 0
"""
    assert outcome(on_one_card(EVERY_CALL, (BEFORE_THE_MODEL, finds + BEFORE_THE_MODEL))) == ("gpu-shared", "pass")


def test_a_script_that_chooses_the_cpu_is_simulated(on_one_card):
    record = on_one_card("corpus/with_accelerate.py", ("Accelerator(gradient", "Accelerator(cpu=True, gradient"))
    assert outcome(record) == ("simulated", "pass")
    assert record.run.environment.targets["train.py"].gpus == 0


@pytest.mark.parametrize(
    ("statement", "way_out"),
    [
        ("raise torch.cuda.OutOfMemoryError('CUDA out of memory.')", "smaller model"),
        ("raise RuntimeError('CUDA error: CUBLAS_STATUS_NOT_INITIALIZED')", "index out of range"),
        ("raise RuntimeError('CUDA error: operation not permitted when stream is capturing')", "graphs off"),
        ("raise RuntimeError('in DataLoader worker process 0.\\nCUDA error: initialization error')", "forks"),
        ("w = torch.ones(1, requires_grad=True); torch.cond(w > 0, lambda x: x * w, torch.sin, (w * 2,))", "`if`"),
        ("torch._C._cuda_setDevice(rank)", "--cpu"),
        ("dist.all_reduce(ones.short())", "gloo, which lacks this one"),
    ],
)
def test_a_crash_of_kvproofs_own_making_is_no_failure(on_one_card, statement, way_out):
    record = on_one_card(EVERY_CALL, (BEFORE_THE_MODEL, f"if world > 1:\n    {statement}\n{BEFORE_THE_MODEL}"))
    assert outcome(record)[1] == "error setup-limit"
    assert way_out in record.results[0].pattern


@pytest.mark.parametrize(
    ("chosen", "cards", "mode"),
    [(None, "23", "gpu"), ("'0,3'", "33", "gpu-shared")],
    ids=["as-the-user-says", "as-the-script-says-within-that"],
)
def test_ranks_get_cards_of_their_own_among_the_visible(on_two_of_four_cards, chosen, cards, mode):
    choice = f"os.environ['CUDA_VISIBLE_DEVICES'] = {chosen}\n" if chosen else ""
    proof = f"assert torch.cuda.get_device_properties(rank).uuid == 'card-' + {cards!r}[rank] or world == 1\n"
    record = on_two_of_four_cards(
        EVERY_CALL,
        ("device = torch", f"{choice}import torchvision\ndevice = torch"),
        (BEFORE_THE_MODEL, proof + BEFORE_THE_MODEL),
    )
    assert outcome(record) == (mode, "pass")
    assert record.run.environment.targets["train.py"].gpus == len(set(cards))


DRIVER_ALONE = """
import ctypes, types
def load(name, *args, original=ctypes.CDLL, **kwargs):
    driver = types.SimpleNamespace(cuInit=lambda _: 0, cuDeviceGetCount=lambda count: setattr(count._obj, "value", 1))
    return driver if name == "libcuda.so.1" else original(name, *args, **kwargs)
ctypes.CDLL = load
"""


@pytest.mark.nightly
def test_cards_that_torch_cannot_use_get_a_note(python_with, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DRIVER_ALONE)
    with checker(python_with("torch==2.13.0", "numpy"), tmp_path, PYTHONPATH=str(tmp_path)) as check:
        record = check("corpus/plain_ddp.py")
    assert outcome(record) == ("simulated", "pass")
    assert any("cannot use: Torch not compiled with CUDA" in note for note in record.run.notes)


def test_ranks_that_the_script_forks_get_cards_of_their_own(on_two_of_four_cards):
    edits = [
        ("parser.parse_args().copies", "torch.cuda.device_count()"),
        ("torch.nn.Linear(6, 2)", "torch.nn.Linear(6, 2).cuda(me)"),
    ]
    assert outcome(on_two_of_four_cards("corpus/starts_ranks.py", *edits)) == ("gpu", "pass")
