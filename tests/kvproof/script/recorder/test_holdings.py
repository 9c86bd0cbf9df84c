import copy
import types

import torch

from kvproof.guest.recorder.holdings import held
from kvproof.guest.recorder.weights import Models


def test_modules_and_shadow_copies_are_held_once_and_aliases_are_not():
    models = Models()
    net = torch.nn.Sequential(torch.nn.Linear(3, 2))
    teacher, wrapper = copy.deepcopy(net), torch.nn.DataParallel(net)
    optimizer = torch.optim.Adam(wrapper.parameters())
    net(torch.ones(3)).sum().backward()
    optimizer.step()
    ema = types.SimpleNamespace(shadow=[each.detach().clone() for each in net.parameters()])
    others = net.state_dict(), [each.grad for each in net.parameters()], [torch.ones(2)]

    found = held(models)

    here = "test_modules_and_shadow_copies_are_held_once_and_aliases_are_not()"
    names = [f"Sequential{copy}:0.{name}" for copy in ("", "#2") for name in ("weight", "bias")]
    assert list(found) == [*names, f"{here}.ema.shadow[0]", f"{here}.ema.shadow[1]"], others
    assert found["Sequential#2:0.bias"] is teacher[0].bias
    assert found[f"{here}.ema.shadow[1]"] is ema.shadow[1]
