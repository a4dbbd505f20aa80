"""`program.graph`, and the passes that users write."""

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import spotweld

aten = torch.ops.aten


def calls(graph, name):
    return graph.find(lambda node: node.target and node.target.split(".")[1] == name)


def through_capture(f, args, passes):
    return spotweld.capture(f, args, passes=passes, fallback=False)


def through_compile(f, args, passes):
    return torch.compile(f, backend="spotweld", options={"passes": passes, "fallback": False})


both = pytest.mark.parametrize("front_end", [through_capture, through_compile])


def test_inputs_have_the_users_order_and_names():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight

    def f(unused, batch, scale, **more):
        return model(more["extra"] + batch["mask"][0].t()) * scale

    graph = spotweld.capture(f, (randn(1), {"mask": [randn(3, 2)]}, 2.0), {"extra": randn(3)}).graph
    names = ["unused", "batch['mask'][0]", "scale", "extra", "model.0.weight", "model.0.bias", "model.1.bias"]
    assert [value.name for value in graph.inputs] == names
    assert list(graph)[-1] == graph.output and len(graph) == len(list(graph))
    (add,), products = calls(graph, "add"), calls(graph, "addmm")
    (value,) = add.results
    assert (value.shape, value.strides, value.dtype, value.device) == (
        (2, 3),
        (1, 2),
        torch.float32,
        torch.device("cpu"),
    )
    assert value.users == add.users == products[:1] and value.node == add
    assert add.arguments == {"self": graph.inputs[3], "other": add.operands[1], "alpha": 1}
    assert add.location == (__file__, f.__code__.co_firstlineno + 1)
    assert graph.find(lambda node: node in products, reverse=True) == products[::-1]


@both
def test_a_pass_inserts_replaces_and_erases(front_end):
    table = randn(4)

    def leaky(graph):
        for node in calls(graph, "relu"):
            graph.replace(node, graph.insert(aten.leaky_relu.default, node.operands[0], 0.25, before=node))
            graph.erase(node)

    def shift(graph):
        (node,) = calls(graph, "leaky_relu")
        graph.replace(
            node, graph.insert(lambda x: (x.t().contiguous() + table[:, None]).t(), node, before=node.users[0])
        )

    def f(x):
        y = x.relu()
        return y * 2, y.view(-1)[1:]

    x = randn(3, 4)
    want = nn.functional.leaky_relu(x, 0.25) + table
    assert_close(front_end(f, (x,), [leaky, shift])(x), (want * 2, want.view(-1)[1:]), check_stride=True)


@both
def test_a_pass_can_remove_a_fallback(front_end):
    def own_exponential(graph):
        (node,) = [n for n in graph if n.falls_back and "matrix_exp" in n.target]
        graph.replace(node.results[0], graph.insert(torch.exp, node.operands[0], before=node))

    x = torch.zeros(1, 1)
    assert front_end(lambda x: torch.linalg.matrix_exp(x) + 1, (x,), [own_exponential])(x).item() == 2


def test_subgraphs_are_cloned_with_their_inner_edges():
    def edit(graph):
        sin, mul, add = (calls(graph, name)[0] for name in ("sin", "mul", "add"))
        assert graph.is_leaf_subgraph([mul, add]) and not graph.is_leaf_subgraph([sin, mul])
        new_mul, new_sin = graph.clone_subgraph([mul, sin], before=graph.output)
        assert new_mul.operands == [new_sin.results[0], graph.inputs[1]] and new_sin.operands == sin.operands
        graph.set_operand(new_sin, 0, graph.inputs[1])
        graph.set_operand(graph.output, 1, new_mul)

    x, y = randn(2, 5).unbind()
    program = through_capture(lambda x, y: (x.sin() * y + 1, x), (x, y), [edit])
    assert_close(program(x, y), (x.sin() * y + 1, y.sin() * y))


def test_a_clone_has_regions_of_its_own():
    def edit(graph):
        (cond,) = calls(graph, "cond")
        (clone,) = graph.clone_subgraph([cond], before=graph.output)
        region = clone.regions[0]
        (sin,) = calls(region, "sin")
        region.replace(sin, region.insert(torch.exp, sin.operands[0], before=sin))
        graph.set_operand(graph.output, 1, clone)

    x = torch.ones(3)
    program = through_capture(lambda x: (torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x), (x,), [edit])
    assert_close((*program(x), *program(-x)), (x.sin(), x.exp(), x.cos(), x.cos()))
    assert len(program.graph.schemas("cond")) == 2


@pytest.mark.parametrize("keep", [False, True])
def test_dead_code_goes_and_effects_stay(keep):
    def edit(graph):
        graph.keep_dead_code = keep
        graph.insert(torch.tanh, graph.inputs[0], before=graph.output)

    x = torch.zeros(2)
    program = through_capture(lambda x: x.add_(1) is None, (x,), [edit])
    graph = program.graph
    assert len(calls(graph, "tanh")) == keep == graph.remove_dead_code()
    assert [node.has_effect for node in graph if node.kind == "call"] == [False, True]
    assert program(x) is False and x.tolist() == [1, 1]


@both
def test_a_broken_graph_names_the_pass_and_the_node(front_end):
    def too_early(graph):
        graph.move(calls(graph, "cos")[0], before=calls(graph, "sin")[0])

    def wrong_shape(graph):
        (sin,) = calls(graph, "sin")
        graph.replace(sin, graph.insert(torch.sum, sin.operands[0], before=sin))

    x = randn(3)
    for edit, words in ((too_early, "comes later"), (wrong_shape, r"needs f32\[3\]")):
        torch.compiler.reset()
        with pytest.raises(
            ValueError, match=rf"pass '{edit.__name__}', the node 'cos_\d+'.*test_graph_api.py.*{words}"
        ):
            front_end(lambda x: x.sin().cos(), (x,), [edit])(x)


def test_misused_handles_raise():
    graph, other = (spotweld.capture(lambda x: x.sin().cos(), (randn(3),)).graph for _ in range(2))
    (sin,), (cos,) = calls(graph, "sin"), calls(graph, "cos")
    (value,) = cos.results
    with pytest.raises(ValueError, match="uses it"):
        graph.erase(sin)
    with pytest.raises(ValueError, match="another graph"):
        other.erase(cos)
    with pytest.raises(ValueError, match="may not write"):
        graph.insert(torch.relu_, sin, before=cos)
    graph.replace(cos, sin)
    graph.erase(cos)
    for use in (lambda: cos.name, lambda: value.shape, lambda: graph.erase(cos), lambda: graph.replace(sin, value)):
        with pytest.raises(ValueError, match="has been erased"):
            use()
    graph.verify()


def test_dumps_stay_in_their_folder(tmp_path):
    graph = spotweld.capture(torch.sin, (randn(3),)).graph
    names = ["plain", "../up", str(tmp_path / "absolute"), "..", "", "a\0b", "\ud800", "x" * 999, "x" * 998]
    folder = tmp_path / "graphs"
    assert spotweld.dump_graphs(dict.fromkeys(names, graph), folder) == folder
    assert list(tmp_path.iterdir()) == [folder] and len(list(folder.iterdir())) == len(names)
    assert "aten.sin" in (folder / "plain.txt").read_text()
    made = spotweld.dump_graphs({"g": graph})
    (made / "g.txt").unlink()
    made.rmdir()
