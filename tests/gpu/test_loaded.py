"""A loaded program's state and views on a GPU."""

import copy

import torch

import spotweld


def test_a_copy_takes_the_state_from_the_gpu_and_results_are_views(tmp_path):
    total = torch.zeros(2, 2)

    def f(x):
        y = total.add_(x) * 2
        return y, y.t(), x[1]

    with torch.no_grad():
        spotweld.capture(f, (torch.ones(2, 2),)).save(tmp_path / "f.weld", targets=["sm_90"])
    loaded, x = spotweld.load(tmp_path / "f.weld"), torch.ones(2, 2).cuda()
    loaded(x)
    for program in (copy.deepcopy(loaded), loaded):
        y, transposed, row = program(x)
        assert y.cpu().tolist() == [[4, 4], [4, 4]]
    before = x._version, y._version
    torch.autograd.graph.increment_version([row, transposed])
    assert (x._version, y._version) == (before[0] + 1, before[1] + 1)


def test_sessions_have_their_own_state_on_the_gpu_over_one_set_of_weights(tmp_path):
    total, weight = torch.zeros(4), torch.arange(4.0)
    with torch.no_grad():
        add = spotweld.capture(lambda x: total.add_(x * weight).sum(), (torch.ones(4),))
        pick = spotweld.capture(lambda index: (total + weight)[index], (torch.tensor([0]),))
    spotweld.save(tmp_path / "f.weld", {"add": add, "pick": pick}, targets=["sm_90"])
    module, x, last = spotweld.load(tmp_path / "f.weld"), torch.ones(4).cuda(), torch.tensor([3]).cuda()
    first, second = module.session(), module.session()
    first["add"](x)
    assert first.state["total"].tolist() == [0, 1, 2, 3]
    second.state["total"] = x * 10
    assert [session["pick"](last).item() for session in (first, second, module)] == [6, 13, 3]
    first.reset()
    assert first["pick"](last).item() == 3
