import sys

from kvproof.execution import environments
from kvproof.model.errors import CannotTell


def test_bisect_finds_the_release_and_steps_over_one_that_will_not_install(kvproof, project, monkeypatch):
    def build(requirements, **_):
        """Stand in for pip: a release's interpreter is ours, with the release in a variable."""
        release = requirements[0].removeprefix("store==")
        if release == "4":
            raise CannotTell("installing store==4 failed")
        python = project.folder / f"python-{release}"
        python.write_text(f'#!/bin/sh\nRELEASE={release} exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        return python

    monkeypatch.setattr(environments, "build", build)
    project.edit_driver("sum(parts)", "sum(parts[: 3 if int(__import__('os').environ['RELEASE']) >= 3 else 4])")

    ran = kvproof("bisect", "store", 1, 6, "--releases", "2,3,4,5", "--target", "mine", "--devices", 4)

    assert ran.status == 0
    assert "4: cannot tell: installing store==4 failed" in ran.out
    assert "aggregation.sum broke in store 3, the release after 2." in ran.out
    [failure] = [result for result in project.record("kvproof-report/3")["results"] if result["verdict"] == "fail"]
    assert f"--python {project.folder}/python-3" in failure["replay"]
