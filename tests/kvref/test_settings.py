import numpy as np
import pytest

import kvref
from kvref.errors import ArgumentError

pytestmark = pytest.mark.usefixtures("simulated")


def test_an_argument_beats_our_variable_which_beats_mxnets(monkeypatch):
    assert kvref.create().settings == kvref.Settings()
    monkeypatch.setenv("MXNET_KVSTORE_BIGARRAY_BOUND", "10")
    assert kvref.create().settings.big_array_bound == 10
    monkeypatch.setenv("KVREF_BIG_ARRAY_BOUND", " 20 ")
    assert kvref.create().settings.big_array_bound == 20
    assert kvref.create(settings={"big_array_bound": 30}).settings.big_array_bound == 30
    assert kvref.create(settings=kvref.Settings()).settings == kvref.Settings()


@pytest.mark.parametrize("count", [1, 2])
def test_a_trainer_and_its_store_have_the_same_settings(count):
    weight = kvref.Parameter("w", np.zeros(1), kvref.devices(count))
    trainer = kvref.Trainer([weight], "sgd", update_on_kvstore=True, settings={"workspace_limit_mb": 1})
    assert trainer.settings == trainer.kvstore.settings == kvref.Settings(workspace_limit_mb=1)
    assert trainer.kvstore._workspace.limit_bytes == 2**20


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"workspace_limit": 1}, "Did you mean 'workspace_limit_mb'"),
        ({"fuse_size_mb": 0}, "fuse_size_mb must be above 0"),
        ({"workspace_limit_mb": 1e305}, "workspace_limit_mb must be"),
        ({"reduction_threads": 1.5}, "whole number"),
        ({"update_on_kvstore": "0"}, "True or False"),
        ({"transport": "udp"}, "auto, tcp"),
        ("fast", "Settings or a dict"),
    ],
)
def test_a_wrong_setting_is_named(settings, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        kvref.create(settings=settings)


@pytest.mark.parametrize(
    ("variable", "text"),
    [("KVREF_FUSE_SIZE_MB", "4MB"), ("KVREF_FUSE_SIZE_MB", "-1"), ("MXNET_UPDATE_ON_KVSTORE", "maybe")],
)
def test_a_wrong_variable_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ArgumentError, match=variable):
        kvref.create()
