"""`for_generation` calibrates 4-bit weights on the user's tokens, or on text that the model writes."""

import pytest
import torch
import transformers

import spotweld

WORDS = 24  # So few that their embeddings span only a part of the channels.


def decoder():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes)).eval()


def test_the_model_s_own_text_and_the_user_s_both_lower_the_error():
    model, tokens = decoder(), torch.randint(WORDS, (1, 30))
    texts = [torch.randint(WORDS, (300,)).tolist(), {"input_ids": torch.randint(WORDS, (2, 200))}]
    random_state = torch.get_rng_state()

    def error(**options):
        compiled = spotweld.for_generation(model, max_length=32, quantize="int4", **options)
        return (compiled(tokens).logits - model(tokens).logits).norm()

    plain = error(calibration=False)
    assert error() < 0.7 * plain
    assert error(calibration=texts) < 0.7 * plain
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("calibration", "kind", "message"),
    [(["Some text"], TypeError, "takes token ids"), ([[1, 2, WORDS]], ValueError, "outside the model's vocabulary")],
)
def test_bad_calibration_text_is_named(calibration, kind, message):
    with pytest.raises(kind, match=message):
        spotweld.for_generation(decoder(), max_length=32, quantize="int4", calibration=calibration)
