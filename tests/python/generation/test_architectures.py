"""Unmodified transformers models give eager's tokens and logits, or an error that says why not."""

import pytest
import torch
import transformers
from launching import native
from tiny_models import TESTED, TOKENS, compare_with_eager, inputs_for, make

import spotweld


# test_generating.py and test_encoder_decoders.py have the others, which they compile anyway.
@pytest.mark.parametrize("kind", sorted(TESTED.keys() - {"llama", "t5", "whisper"}))
def test_eagers_tokens_and_logits(kind):
    model = make(kind)
    compare_with_eager(model, spotweld.for_generation(model, max_length=32))


def one_layer():
    return make("llama", num_hidden_layers=1)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_frequencies_that_change_bound_the_length(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 24, "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [5.0] * 4}
    longest = 24 if kind == "dynamic" else 48
    model = make("llama", num_hidden_layers=1, rope_parameters=rope, max_position_embeddings=longest)
    model(torch.ones(1, 40, dtype=torch.int64))  # That leaves it with the other frequencies.
    with pytest.raises(spotweld.UnsupportedError, match="after 24 tokens"):
        spotweld.for_generation(model, max_length=25)
    chat = spotweld.for_generation(model)
    assert chat.max_length == 24
    compare_with_eager(model, chat)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        chat(torch.tensor([[3]]), position_ids=torch.tensor([[24]]))


def test_a_table_of_positions_bounds_the_length():
    model = make("gpt2", num_hidden_layers=1, n_positions=12)
    chat, tokens = spotweld.for_generation(model, max_length=100), torch.tensor([[3, 4]])
    with pytest.warns(RuntimeWarning, match="stopped at 12 tokens"):
        got = chat.generate(tokens, min_new_tokens=10, max_new_tokens=50)
    assert torch.equal(got, model.generate(tokens, min_new_tokens=10, max_new_tokens=10))


def test_a_branch_on_data_is_refused_with_its_line():
    def clip(module, inputs, output):
        return output if output.abs().max() < 1e3 else output.clamp(-1e3, 1e3)

    model = one_layer()
    model.model.norm.register_forward_hook(clip)
    with pytest.raises(
        spotweld.CaptureError, match=r"(?s)LlamaForCausalLM.*test_architectures.py:\d+: return output if"
    ):
        spotweld.for_generation(model)


def test_an_operator_that_does_not_compile_is_refused_with_its_line():
    model = one_layer()
    model.model.norm.register_forward_hook(
        lambda module, inputs, output: torch.linalg.eigvals(output.diag_embed()).real
    )
    with pytest.raises(spotweld.UnsupportedError, match=r"(?s)eig.*test_architectures.py:\d+"):
        spotweld.for_generation(model)


def test_a_model_that_looks_ahead_is_refused():
    model = one_layer()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + output.mean(1, keepdim=True))
    with pytest.raises(spotweld.UnsupportedError, match="not causal"):
        spotweld.for_generation(model)


def test_a_recurrent_model_is_refused():
    config = transformers.MambaConfig(hidden_size=16, num_hidden_layers=1, **TOKENS)
    with pytest.raises(spotweld.UnsupportedError, match=r"MambaForCausalLM.*only keys and values"):
        spotweld.for_generation(transformers.MambaForCausalLM(config))


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, TypeError, "not a Linear"),
        (lambda: one_layer().model, {}, TypeError, "can generate.*not a LlamaModel"),
        (lambda: one_layer().to("meta"), {}, spotweld.UnsupportedError, "weights on meta"),
        (one_layer, {"max_length": 0}, ValueError, "max_length must be"),
        (one_layer, {"quantise": "int8"}, ValueError, "unknown option 'quantise'"),
        (one_layer, {"freeze": False}, ValueError, "freeze=False"),
        (one_layer, {"example": torch.ones(1, 2)}, ValueError, "has none"),
    ],
)
def test_each_mistake_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        spotweld.for_generation(model(), **options)


def test_a_quantised_model_has_a_cache_of_16_bits_and_stays_close(tmp_path):
    model = make("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=128, head_dim=16)
    chat = spotweld.for_generation(model, max_length=32, quantize="int8")
    inputs = inputs_for(model, 2, 8)
    got, want = chat(**inputs).logits[:, 1:], model(**inputs).logits[:, 1:]
    assert 1e-4 < (got - want).norm() / want.norm() < 0.1
    chat.save(tmp_path / "small.weld")
    assert torch.equal(spotweld.load(tmp_path / "small.weld").generate(**inputs), chat.generate(**inputs))
    shown = native("inspect", tmp_path / "small.weld")
    assert "held[0]: float16[1, 2, 32, 16]" in shown
    assert "quantised codes" in shown
    assert shown.count("avx512: ") == 2  # For VNNI and for AMX.


def test_a_model_in_16_bits_keeps_its_dtype():
    model = one_layer().bfloat16()
    tokens = inputs_for(model, 1, 8)["input_ids"]
    torch.testing.assert_close(
        spotweld.for_generation(model)(tokens).logits, model(tokens).logits, atol=0.06, rtol=0.05
    )
