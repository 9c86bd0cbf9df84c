"""The long runs, in what the corpus cannot show: how they reach a save, and what they keep from the outside world."""

import select
import socket

import pytest

from . import studies
from .studies import changes

pytestmark = pytest.mark.frameworks
RESUMED, VALIDATED = "corpus/resumed.py", "corpus/validated.py"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("life"))
        yield folder


@pytest.fixture(scope="module")
def python(python_with):
    return python_with("torch==2.13.0", "numpy")


@pytest.fixture(scope="module")
def check(python, project):
    with studies.checker(python, project) as checks:
        yield lambda *script, **options: checks(*script, **{"reach_s": 5, **options})


def result(record, check):
    [found] = [each for each in record.results if each.check == check]
    return found


def test_a_save_after_a_long_epoch_is_reached_with_short_ones(check):
    long_epochs = [("randn(96, 6)", "randn(120000, 6)"), ("done % 5 == 0", "position + 1 == len(loader)")]
    record = check(RESUMED, *long_epochs, ('"scheduler": scheduler, ', ""), reach_s=1)
    assert result(record, "resume.same").cause == "schedule-lost"
    assert "each epoch of a short run was ended early" in changes(record)


def test_a_save_that_is_out_of_reach_is_a_skip_that_says_how_to_get_there(check):
    record = check(RESUMED, ("len(loader), 3)", "len(loader), 10**6)"), ("done % 5", "done % 10**5"), reach_s=0.5)
    for name in ("checkpoint.whole", "resume.same"):
        assert result(record, name).verdict == "skip"
        assert "Raise --reach" in result(record, name).message


def test_a_restart_that_ignores_its_arguments_is_an_error(check):
    record = check(RESUMED, ('os.path.exists("last.pt")', "False"), resume_with="--resume last.pt")
    assert (result(record, "resume.same").verdict, result(record, "resume.same").cause) == (
        "error",
        "resume-not-judged",
    )


def test_beyond_its_steps_a_script_uploads_nothing(check):
    with socket.create_server(("127.0.0.1", 0)) as server:
        upload = f"import socket; socket.create_connection({server.getsockname()}).sendall(b'weights')\n"
        record = check(VALIDATED, ('"best.pt")\n', f'"best.pt"); {upload}'))
        while select.select([server], [], [], 0)[0]:
            with server.accept()[0] as line:
                assert line.recv(10) == b""
    assert not [each.cause for each in record.results if each.cause]
    assert result(record, "metrics.evaluation").verdict == "pass"
    assert any("where it would send data" in change for change in changes(record))


def test_local_batch_statistics_and_a_metric_in_a_file_raise_no_alarm(check):
    in_a_file = 'open("log.json", "w").write(str({"gap": mean - loss.item(), "loss": mean})); print(f"'
    printed = 'print(f"{time.time() - began:.4f} s: train {loss:.4f} loss {mean:.4f} accuracy {accuracy:.4f}'
    record = check(VALIDATED, ("nn.ReLU()", "nn.BatchNorm1d(12), nn.ReLU()"), (printed, in_a_file))
    assert result(record, "metrics.evaluation").compared == {"metrics": 2, "evaluations": 2}
    assert "The ranks' buffers differ, so all evaluated with rank 0's." in record.run.notes
