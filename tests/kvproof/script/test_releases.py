"""A torch that lacks a feature, which is hidden here. test_corpus.py can run on the old releases themselves."""

import pytest

from .studies import checker, outcome

pytestmark = pytest.mark.frameworks

HIDING = "import torch\ndel torch.cpu.Stream.record_event, torch.cpu.Stream.wait_event"


@pytest.fixture(scope="module")
def check(python_with, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site-packages")
    (folder / "sitecustomize.py").write_text(HIDING)
    with checker(python_with("torch==2.13.0", "numpy"), tmp_path_factory.mktemp("old"), PYTHONPATH=str(folder)) as made:
        yield made


def test_fsdp2_runs_on_a_cpu_whose_streams_have_no_events(check):
    assert outcome(check("corpus/sharded.py", cpu=True)) == ("simulated", "pass")


@pytest.mark.parametrize(("backend", "expected"), [("nccl", "pass"), ("gloo", "fail crash")])
def test_what_gloo_lacks_is_made_up_only_where_it_stands_in_for_nccl(check, backend, expected):
    uneven = (
        "dist.all_gather([torch.zeros(n + 1) for n in range(dist.get_world_size())], torch.ones(dist.get_rank() + 1))"
    )
    record = check("corpus/plain_ddp.py", ('init_process_group("gloo")', f'init_process_group("{backend}")\n{uneven}'))
    assert outcome(record) == ("simulated", expected)
