"""Models with an encoder of tokens, and with one of speech."""

import pytest
import torch
import transformers
from launching import generate, native
from tiny_models import TOKENS, compare_with_eager, inputs_for, make, tokenizer

import spotweld

LANGUAGES = {"<|en|>": 90, "<|de|>": 91, "<|fr|>": 92}


def build(model, folder):
    compiled = spotweld.for_generation(model, max_length=40)
    compiled.save(folder / "model.weld", ["avx2"], tokenizer=tokenizer(None))
    return model, compiled, spotweld.load(folder / "model.weld"), folder / "model.weld"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return build(make("t5"), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    model = make("whisper")
    config = model.generation_config
    config.lang_to_id, config.task_to_id = LANGUAGES, {"translate": 93, "transcribe": 94}
    config.no_timestamps_token_id, config.is_multilingual, config._from_model_config = 95, True, False
    config.forced_decoder_ids, config.suppress_tokens = [[1, None], [2, 94]], [5, 6, 7]
    return build(model, tmp_path_factory.mktemp("speech"))


@pytest.mark.parametrize("kind", ["text", "speech"])
def test_eagers_tokens_and_logits(kind, request):
    model, compiled, loaded, _ = request.getfixturevalue(kind)
    compare_with_eager(model, compiled)
    compare_with_eager(model, loaded)


@pytest.mark.parametrize("kind", ["text", "speech"])
def test_beams(kind, request):
    model, compiled, *_ = request.getfixturevalue(kind)
    settings = inputs_for(model, 2, 5) | {"num_beams": 3, "max_new_tokens": 9}
    assert torch.equal(compiled.generate(**settings), model.generate(**settings))


def test_a_source_may_be_longer_than_max_length_and_the_decoder_may_have_a_prompt(text):
    model, compiled, loaded, _ = text
    for start in ([[0, 8, 9]] * 2, [[8, 9], [10, 11]]):
        settings = inputs_for(model, 2, 70) | {"decoder_input_ids": torch.tensor(start), "max_new_tokens": 5}
        assert compiled.generate(**settings).tolist() == model.generate(**settings).tolist()
        assert loaded.generate(**settings).tolist() == model.generate(**settings).tolist()


def test_a_source_that_was_overwritten_is_encoded_again(speech):
    model, compiled, *_ = speech
    features = inputs_for(model, 2, 0)["input_features"]
    for _ in range(2):
        assert torch.equal(compiled.generate(features, max_new_tokens=5), model.generate(features, max_new_tokens=5))
        features[0].neg_()


@pytest.mark.parametrize(
    "settings", [{"language": "de"}, {"task": "translate"}, {"language": "<|fr|>", "task": "translate"}]
)
def test_language_and_task(speech, settings):
    model, compiled, loaded, _ = speech
    features = inputs_for(model, 3, 0)["input_features"]
    end = model.generate(features, **settings, max_new_tokens=8)[0, 3].item()
    settings = settings | {"max_length": 8, "eos_token_id": end}
    want = model.generate(features, **settings).tolist()
    assert compiled.generate(features, **settings).tolist() == want
    assert loaded.generate(features.numpy(), **settings).tolist() == want


def test_timestamps_take_transformers_loop(speech):
    model, compiled, loaded, _ = speech
    settings = inputs_for(model, 1, 0) | {"return_timestamps": True, "max_new_tokens": 6}
    settings |= {"no_timestamps_token_id": 80, "language": "en"}
    assert torch.equal(compiled.generate(**settings), model.generate(**settings))
    with pytest.raises(spotweld.UnsupportedError, match="return_timestamps"):
        loaded.generate(**settings)


def test_an_example_gives_the_shape_of_other_features_and_their_mask_is_never_ignored(speech):
    sizes = {
        f"{side}_num_{part}": 2 for side in ("encoder", "decoder") for part in ("hidden_layers", "attention_heads")
    }
    config = transformers.MoonshineConfig(
        hidden_size=32, intermediate_size=32, initializer_range=0.3, **sizes, **TOKENS
    )
    model, samples = transformers.MoonshineForConditionalGeneration(config).eval(), torch.randn(2, 4000)
    with pytest.raises(ValueError, match="input_values; pass one as example="):
        spotweld.for_generation(model)
    compiled = spotweld.for_generation(model, max_length=16, example=samples)
    settings = {"attention_mask": torch.ones(2, 4000), "max_new_tokens": 6}
    assert torch.equal(compiled.generate(samples, **settings), model.generate(samples, **settings))
    with pytest.raises(spotweld.UnsupportedError, match="attention_mask"):
        compiled.generate(samples, attention_mask=torch.ones(2, 4000).tril(3000), max_new_tokens=6)
    settings = inputs_for(speech[0], 2, 0) | {"attention_mask": torch.ones(2, 24).tril(9), "max_new_tokens": 6}
    assert torch.equal(speech[1].generate(**settings), speech[0].generate(**settings))


def test_a_front_end_is_compiled_in_front_of_the_encoder(speech, tmp_path):
    def features(audio):
        return torch.stft(audio, 14, 4, window=torch.hann_window(14), return_complex=True)[..., :24].abs().log1p()

    model, audio, settings = speech[0], torch.randn(2, 96), {"language": "de", "max_new_tokens": 7}
    compiled = spotweld.for_generation(model, max_length=40, example=audio, preprocess=features)
    compiled.save(tmp_path / "f.weld", ["avx2"])
    want = model.generate(features(audio), **settings).tolist()
    assert compiled.generate(audio, **settings).tolist() == want
    assert spotweld.load(tmp_path / "f.weld").generate(audio.numpy(), **settings).tolist() == want
    with pytest.raises(TypeError, match="example="):
        spotweld.for_generation(model, preprocess=features)


def test_each_mistake_is_named(text, speech):
    features = torch.zeros(1, 8, 24)
    for act, message in [
        (lambda: speech[2].generate(features[..., :20]), r"\[1, 8, 20\], but must have \[batch, 8, 24\]"),
        (lambda: speech[2].generate(features.double()), "float64, but must have float32"),
        (lambda: speech[2].generate(features, language="xx"), 'no language "xx"'),
        (lambda: speech[2].generate(), "needs input_features"),
        (lambda: speech[1].generate(features, return_token_timestamps=True), "return_token_timestamps"),
        (lambda: text[2].generate([[3]], decoder_input_ids=[[0], [0]]), "has 1 rows, but the decoder's has 2"),
        (lambda: text[1].generate(encoder_outputs=text[0].encoder(torch.tensor([[3]]))), "encoder_outputs"),
    ]:
        with pytest.raises((spotweld.UnsupportedError, TypeError, ValueError), match=message):
            act()


def test_the_command(text, speech):
    model, *_, path = text
    words = tokenizer(None)
    tokens = words("Hello", return_tensors="pt").input_ids
    want = model.generate(tokens, max_new_tokens=6)[0, 1:]
    assert generate(path, "Hello", "-n", 6).stdout == words.decode(want, skip_special_tokens=True) + "\n"
    printed = native("generate", path, "--tokens", *tokens[0].tolist(), "--settings", '{"max_new_tokens": 6}')
    assert [*map(int, printed.split())] == want.tolist()
    assert "takes input_features" in generate(speech[3], "Hello", status=1).stderr
