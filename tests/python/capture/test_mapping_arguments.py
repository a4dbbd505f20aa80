"""Arguments like a tokenizer's result, and functions that add to the dict that they are given."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from transformers import BatchEncoding

import spotweld


def batch(length, kind=BatchEncoding):
    return kind({"input_ids": torch.randint(9, (2, length)), "attention_mask": torch.randint(2, (2, length))})


def test_a_batch_encoding_is_nested_like_a_dict(tmp_path):
    def f(given):
        return (given.input_ids * given["attention_mask"]).sum(1)

    length = {1: Dim("length", min=1)}
    marks = [{"input_ids": length, "attention_mask": length}]
    program = spotweld.capture(f, (batch(3),), dynamic_shapes=marks, fallback=False)
    program.save(tmp_path / "f.weld", ["avx2"])
    loaded, other = spotweld.load(tmp_path / "f.weld"), batch(7)
    assert_close([program(other), loaded(other), loaded(dict(other))], [f(other)] * 3)
    other["token_type_ids"] = other.input_ids
    for compiled in (program, loaded):
        with pytest.raises(spotweld.GuardError, match="has other fields"):
            compiled(other)


def test_the_examples_private_attributes_do_not_reach_the_trace():
    with pytest.raises(AttributeError):
        spotweld.capture(lambda given: given.input_ids * given.n_sequences, (batch(3),))


@pytest.mark.parametrize("kind", [dict, BatchEncoding])
def test_a_function_may_set_items_of_the_dict_that_it_returns(kind):
    def f(features):
        features["total"] = features.get("total", 0) + features["input_ids"].sum()
        features["attention_mask"] = 1 - features["attention_mask"]
        return features

    program, ours = spotweld.capture(f, (batch(3, kind),), fallback=False), batch(3, kind)
    eager = kind(dict(ours))
    for _ in range(3):
        assert program(ours) is ours
        assert_close(dict(ours), dict(f(eager)))


CHANGES = {
    "not returned": lambda d: d.update(b=1),
    "removed": lambda d: (d.pop("a"), d)[1],
    "nested": lambda d: (d["a"].append(1), d)[1],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_other_changes_are_refused(change):
    with pytest.raises(spotweld.CaptureError, match="changes a container"):
        spotweld.capture(change, ({"a": [torch.ones(1)]},))
