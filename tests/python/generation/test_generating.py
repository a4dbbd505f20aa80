"""`generate` on one tiny decoder: compiled, loaded from its file, and from C and the command."""

import concurrent.futures
import copy
import ctypes
import json
import os
import pickle
import random
import shutil
import signal
import subprocess
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from launching import PACKAGE, generate, native, without_torch
from tiny_models import VOCABULARY, compare_with_eager, inputs_for, make

import spotweld
from spotweld._runtime import generating
from spotweld._tools import compile_command

CAPACITY = 300  # More than a chunk.


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model, path = make("llama"), tmp_path_factory.mktemp("generation") / "chat.weld"
    model.generation_config.max_new_tokens = 7
    chat = spotweld.for_generation(model, max_length=CAPACITY, fallback=False)
    chat.save(path, ["avx2"], tokenizer=tiny_models.tokenizer())
    return types.SimpleNamespace(model=model, chat=chat, path=path)


@pytest.fixture
def model(built):
    return built.model


@pytest.fixture
def path(built):
    return built.path


@pytest.fixture
def chat(built):
    return built.chat.session()


@pytest.fixture
def loaded(path):
    return spotweld.load(path)


@pytest.fixture(params=["chat", "loaded"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def runs(monkeypatch):
    """The result of each call of the runtime's loop."""
    results, usual = [], generating.run

    def run(*args, **kwargs):
        results.append(usual(*args, **kwargs))
        return results[-1]

    monkeypatch.setattr(generating, "run", run)
    return results


def prompt(length, seed=0):
    return torch.randint(3, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(seed))


class Streamer:
    def __init__(self, on_put=lambda count: None):
        self.events, self._on_put = [], on_put

    def put(self, tokens):
        self.events.append(tokens.tolist())
        self._on_put(len(self.events))

    def end(self):
        self.events.append("end")


def test_eagers_tokens_and_logits(model, either):
    compare_with_eager(model, either)


def test_the_model_is_left_as_it_was(model, chat):
    assert model.config._attn_implementation == "sdpa"
    assert isinstance(chat, type(model))
    assert all(weight.is_cpu for weight in model.parameters())
    assert not any(weight.is_cpu for weight in chat.parameters())


def test_a_long_prompt_goes_in_chunks(model, either):
    inputs = inputs_for(model, 2, 280)
    want = model(**inputs).logits
    torch.testing.assert_close(either(**inputs).logits[:, 1:], want[:, 1:], atol=1e-3, rtol=1e-3)
    either.reset()
    torch.testing.assert_close(either(**inputs, logits_to_keep=30).logits, want[:, -30:], atol=1e-3, rtol=1e-3)
    either.reset()
    assert torch.equal(either.generate(**inputs), model.generate(**inputs))


def _settings(model, inputs):
    """Each changes the greedy tokens."""
    new = model.generate(**inputs, max_new_tokens=12)[:, 6:].tolist()
    return [
        {"eos_token_id": [new[0][2], new[1][4]]},
        {"eos_token_id": new[0][2], "pad_token_id": 5},
        {"eos_token_id": new[0][2], "min_new_tokens": 5},
        {"eos_token_id": new[0][2], "min_length": 9},
        {"max_new_tokens": None, "max_length": 11},
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 1, "max_new_tokens": 40},
        {"bad_words_ids": [new[0][1:3], [new[1][0]]]},
        {"suppress_tokens": [new[0][1], new[2][3], 1000]},
        {"begin_suppress_tokens": [new[0][0], new[1][1]]},
        {"forced_eos_token_id": 7},
        {"max_time": 0.0},
    ]


def test_settings_act_as_in_transformers(model, either, runs):
    inputs = inputs_for(model, 3, 6)
    plain = model.generate(**inputs, max_new_tokens=12).tolist()
    cases = [{"max_new_tokens": 12} | settings for settings in _settings(model, inputs)]
    for settings in cases:
        want = model.generate(**inputs, **settings).tolist()
        assert either.generate(**inputs, **settings).tolist() == want != plain, settings
    assert len(runs) == len(cases)


@pytest.mark.parametrize("tokens", [None, [[9]], [[0, 0, 8, 9], [5, 6, 7, 8]]])
def test_a_missing_prompt_or_mask_is_filled_in(model, either, tokens):
    given = tokens and torch.tensor(tokens)
    settings = {"forced_bos_token_id": 11, "begin_suppress_tokens": list(range(50))}
    assert torch.equal(torch.as_tensor(either.generate(given, **settings)), model.generate(given, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 0, "temperature": 0.4},
        {"top_k": 3, "temperature": 2.0},
        {"top_k": None, "top_p": 0.3},
        {"top_k": 8, "top_p": 0.7, "temperature": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.4, "repetition_penalty": 1.5},
    ],
)
def test_samples_follow_transformers_distribution(model, either, settings, runs):
    settings, draws = settings | {"do_sample": True, "max_new_tokens": 1}, 1500
    scores = model.generate(prompt(4), **settings, return_dict_in_generate=True, output_scores=True).scores
    want = scores[0][0].softmax(-1)
    got = either.generate(prompt(4), **settings, num_return_sequences=draws, seed=1)[:, -1].bincount(
        minlength=VOCABULARY
    )
    assert len(runs) == 1
    assert ((got - draws * want).abs() <= 4.5 * (draws * want * (1 - want)).sqrt() + 1e-3).all()


def test_a_seed_repeats_samples(chat, loaded):
    def sample(source, **seed):
        return source.generate(prompt(3), do_sample=True, min_new_tokens=7, **seed).tolist()

    assert sample(chat, seed=5) == sample(loaded, seed=5) != sample(chat, seed=6)
    torch.manual_seed(3)
    first, second = sample(chat), sample(chat)
    torch.manual_seed(3)
    assert sample(loaded) == first != second
    assert sample(chat, seed=5, typical_p=0.9) == sample(chat, seed=5, typical_p=0.9)


class _Even(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(torch.arange(VOCABULARY) % 2 == 1, -torch.inf)


class _AtTen(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.full((len(input_ids),), input_ids.shape[1] == 10)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 15},
        {"logits_processor": [_Even()]},
        {"logits_processor": [transformers.MinLengthLogitsProcessor(20, list(range(60)))]},
        {"stopping_criteria": [_AtTen()]},
        {"prefix_allowed_tokens_fn": lambda row, tokens: [4, 5 + row]},
        {"sequence_bias": [[[7], 9.0]]},
        {"guidance_scale": 2.0},
        {"do_sample": True, "typical_p": 0.5},
    ],
    ids=lambda settings: list(settings)[-1],
)
def test_other_settings_take_transformers_loop_or_are_refused_by_name(model, chat, loaded, settings, runs):
    inputs = inputs_for(model, 1 if "guidance_scale" in settings else 2, 6)
    results = []
    for source in (chat, model):
        torch.manual_seed(0)
        results.append(source.generate(**inputs, **settings).tolist())
    assert results[0] == results[1]
    assert not runs
    with pytest.raises((spotweld.UnsupportedError, ValueError), match="|".join(settings)):
        loaded.generate(**inputs, **settings)


def test_stop_strings_and_a_generation_config(model, chat, loaded):
    tokenizer = tiny_models.tokenizer()
    plain = model.generate(prompt(4))
    settings = {"stop_strings": tokenizer.decode(plain[0, 5:7]), "tokenizer": tokenizer}
    assert chat.generate(prompt(4), **settings).tolist() == plain[:, :7].tolist()
    config = transformers.GenerationConfig(max_new_tokens=9, repetition_penalty=4.0)
    for source in (chat, loaded):
        assert torch.equal(source.generate(prompt(4), config), model.generate(prompt(4), config))


def test_scores_come_from_transformers_loop(model, chat):
    settings = {"return_dict_in_generate": True, "output_scores": True}
    got, want = chat.generate(prompt(4), **settings), model.generate(prompt(4), **settings)
    torch.testing.assert_close(got.scores, want.scores, atol=1e-4, rtol=1e-4)
    assert torch.equal(chat.generate(prompt(4), return_dict_in_generate=True).sequences, want.sequences)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_token": 3}, "max_new_token"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"cache": transformers.DynamicCache()}, "cache"),
        ({"cache_implementation": "quantized"}, "cache_implementation"),
        ({"token_type_ids": torch.ones(1, 4, dtype=torch.int64)}, "token_type_ids"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"do_sample": True, "top_p": 1e-3, "top_k": -1}, "top_k"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"attention_mask": torch.ones(1, 3)}, "must have the shape of the tokens"),
        ({"suppress_tokens": list(range(VOCABULARY))}, "rule out every token"),
    ],
)
def test_no_setting_is_ignored(either, settings, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        either.generate(prompt(4), **settings)


def test_bad_tokens_are_named_and_leave_the_model_usable(model, loaded):
    for tokens, error, message in [
        ([[3, VOCABULARY]], IndexError, "out of bounds"),
        ([[3, -1]], IndexError, "out of bounds"),
        ([3, 4], TypeError, r"\[batch, length\]"),
        ([[3.5]], TypeError, "integers"),
        ([[]], ValueError, "empty"),
        ([[3], [4, 5]], ValueError, "rows of 1 and of 2"),
    ]:
        with pytest.raises(error, match=message):
            loaded.generate(tokens)
    assert loaded.generate([[3, 4]]) == model.generate(torch.tensor([[3, 4]])).tolist()
    assert loaded.generate(np.array([[3, 4]], np.int32)).dtype == np.int64


def test_a_streamer_hears_what_eagers_does(model, either):
    ours, eagers = Streamer(), Streamer()
    either.generate(prompt(4), streamer=ours)
    model.generate(prompt(4), streamer=eagers)
    assert ours.events == eagers.events


def test_ctrl_c_ends_the_loop_and_loses_nothing(model, either, interruptible):
    streamer = Streamer(lambda count: count == 3 and os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        either.generate(prompt(4), streamer=streamer, min_new_tokens=200, max_new_tokens=200)
    assert len(streamer.events) == 3
    assert torch.equal(either.generate(prompt(4)), model.generate(prompt(4)))


def test_a_prompt_that_extends_the_last_reuses_its_cache(model, either, runs):
    first = either.generate(prompt(20))
    edited = torch.cat([first[:, :11], prompt(5, 1)], 1)
    for tokens, reused in [(torch.cat([first, prompt(4, 2)], 1), 26), (edited, 11), (edited, 15), (prompt(30, 3), 0)]:
        assert torch.equal(either.generate(tokens), model.generate(tokens))
        assert runs[-1].reused == reused
    batch = torch.cat([prompt(30, 3), torch.cat([prompt(30, 3)[:, :9], prompt(21, 4)], 1), prompt(30, 5)])
    for tokens in (batch, batch.flip(0)):
        assert torch.equal(either.generate(tokens), model.generate(tokens))
        assert runs[-1].reused == 29
    for forgetful in (either.session(), either):
        either.reset()
        forgetful.generate(batch)
        assert runs[-1].reused == 0


def test_the_same_tokens_under_another_mask_are_read_again(model, either):
    for mask in ([1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1], [1] * 6):
        given = {"input_ids": prompt(6), "attention_mask": torch.tensor([mask])}
        assert torch.equal(either.generate(**given), model.generate(**given))


def test_any_series_of_related_batches_gives_eagers_logits(model, loaded):
    """Rows keep parts of earlier rows, in other places, with other padding and in batches of other sizes."""
    draw, rows = random.Random(0), [[3]]
    for _ in range(120):
        length = max(1, len(rows[0]) + draw.choice([1, 1, 1, 0, 2, -3, 9, -9]))
        starts = [draw.choice(rows) for _ in range(draw.choice([len(rows), len(rows), draw.randint(1, 4)]))]
        starts = [row[: draw.choice([99, 99, 99, draw.randrange(9)])] or [0] * draw.randrange(length) for row in starts]
        rows = [[*(row + draw.choices([3, 4, 5], k=length))[: length - 1], draw.choice([3, 4])] for row in starts]
        tokens, count = torch.tensor(rows), min(draw.choice([1, 1, 1, 3]), length)
        if draw.random() < 0.1:
            with pytest.raises(IndexError):
                loaded(torch.cat([tokens[:, :-1], torch.full((len(rows), 1), VOCABULARY)], 1), logits_to_keep=count)
        got, want = (x(tokens, attention_mask=tokens != 0, logits_to_keep=count).logits for x in (loaded, model))
        shown = tokens[:, -count:] != 0
        torch.testing.assert_close(got[shown], want[shown], atol=2e-4, rtol=1e-4)


def test_threads_generate_at_the_same_time(model, either):
    barrier = threading.Barrier(3, timeout=120)

    def answer(seed):
        streamer = Streamer(lambda count: barrier.wait())
        return either.generate(prompt(5 + seed, seed), min_new_tokens=7, streamer=streamer).tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        got = list(pool.map(answer, range(3)))
    assert got == [model.generate(prompt(5 + seed, seed), min_new_tokens=7).tolist() for seed in range(3)]


def test_max_length_is_a_stated_stop_or_an_error(model, either):
    tokens = prompt(CAPACITY - 3)
    with pytest.warns(RuntimeWarning, match=f"stopped at {CAPACITY} tokens"):
        got = either.generate(tokens, min_new_tokens=7)
    assert torch.equal(got, model.generate(tokens, min_new_tokens=7)[:, :CAPACITY])
    for length in (CAPACITY, CAPACITY + 1):
        with pytest.raises(ValueError, match=f"{length} tokens.*max_length={CAPACITY}"):
            either.generate(prompt(length))


def test_a_cache_takes_memory_only_as_it_fills():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    model = make("llama", num_hidden_layers=1)
    chat = spotweld.for_generation(model, max_length=2**20)  # For 8 rows, that is 1 GiB.
    inputs, before = inputs_for(model, 8, 5), resident()
    got = chat.generate(**inputs, max_new_tokens=4)
    assert resident() - before < 2**26
    assert torch.equal(got, model.generate(**inputs, max_new_tokens=4))


def test_a_pipeline(model, chat, runs):
    def answers(source):
        pipeline = transformers.pipeline("text-generation", source, tokenizer=tiny_models.tokenizer())
        settings = {"do_sample": False, "max_new_tokens": 6}
        conversation = [{"role": "user", "content": "Hi"}]
        return pipeline(["One", "and two"], batch_size=2, **settings), pipeline(conversation, **settings)

    assert answers(chat) == answers(copy.deepcopy(model))
    assert len(runs) == 2


def test_what_a_compiled_model_cannot_do_is_refused(chat, tmp_path):
    assert chat.to("cpu").eval() is chat
    for act, message in [
        (chat.half, "keeps its dtype"),
        (lambda: chat.save_pretrained(tmp_path), "save"),
        (lambda: pickle.dumps(chat), "cannot be pickled"),
        (lambda: chat(prompt(3), labels=prompt(3)), "no labels"),
        (lambda: chat.generate(inputs_embeds=torch.ones(1, 2, 32)), "inputs_embeds"),
        (lambda: chat.save(tmp_path / "a.weld", tokenizer="gpt2"), "not a str"),
        (lambda: chat.save(tmp_path / "a.weld", ["sm_90"]), "only on CPUs"),
        (lambda: spotweld.for_generation(chat), "compiled already"),
    ]:
        with pytest.raises((spotweld.UnsupportedError, TypeError), match=message):
            act()


def test_a_file_keeps_the_settings_of_its_day(model, chat, tmp_path):
    chat.generation_config.update(num_beams=2, repetition_penalty=2.0)
    chat.save(tmp_path / "beams.weld", ["avx2"])
    loaded = pickle.loads(pickle.dumps(spotweld.load(tmp_path / "beams.weld")))
    with pytest.raises(spotweld.UnsupportedError, match=r"num_beams=2\. Set it to 1"):
        loaded.generate(prompt(4))
    assert torch.equal(loaded.generate(prompt(4), num_beams=1), model.generate(prompt(4), repetition_penalty=2.0))
    with pytest.raises(spotweld.UnsupportedError, match="no tokenizer"):
        _ = loaded.tokenizer


def test_another_file_cannot_generate(tmp_path):
    spotweld.capture(torch.neg, (torch.ones(2),)).save(tmp_path / "other.weld", ["avx2"])
    with pytest.raises(spotweld.UnsupportedError, match="cannot generate"):
        spotweld.load(tmp_path / "other.weld").generate([[1]])
    assert "cannot generate" in native("generate", tmp_path / "other.weld", "--tokens", 1, status=1)


def test_the_template_renders_as_in_transformers_but_in_a_sandbox(chat, loaded, tmp_path):
    messages = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "<b>"}]
    want = tiny_models.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert loaded.tokenizer.apply_chat_template(messages, add_generation_prompt=True) == want
    with pytest.raises(ValueError, match="no such role"):
        loaded.tokenizer.apply_chat_template([{"role": "cat", "content": ""}])
    chat.save(
        tmp_path / "a.weld", ["avx2"], tokenizer=tiny_models.tokenizer("{{ raise_exception.__globals__.keys() }}")
    )
    with pytest.raises(ValueError, match="unsafe"):
        spotweld.load(tmp_path / "a.weld").tokenizer.apply_chat_template(messages)


def reply(model, messages):
    tokenizer = tiny_models.tokenizer()
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(tokens)[0, tokens.shape[1] :], skip_special_tokens=True)


def test_the_command_answers_and_converses_without_torch(model, path):
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
    first = reply(model, messages)
    done = generate(path, "-n", 7, "--system", "Be", "Hi", "--threads", 1)
    assert done.stdout == f"{first}\n"
    assert "tokens/s" in done.stderr
    second = reply(model, [*messages, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}])
    done = generate(path, "-n", 7, "--system", "Be", typed="Hi\n\nMore\n/reset\nHi\n")
    assert done.stdout.splitlines() == [first, second, first]
    assert "from the cache" in done.stderr.splitlines()[1]
    done = generate(path, "-", "--raw", "--settings", '{"min_new_tokens": 999}', typed="x" * 290)
    assert f"stopped at {CAPACITY} tokens" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [(["x" * 400], "max_length=300"), (["Hi", "--top-p", 2], "'top_p' is 2"), (["Hi", "--settings", "["], "JSON")],
)
def test_the_command_names_each_mistake(path, words, message):
    shown = generate(path, *words, status=1).stderr
    assert message in shown
    assert "Traceback" not in shown


def test_token_ids_need_no_package(model, path):
    want = model.generate(torch.tensor([[3, 4]]), max_new_tokens=4).tolist()
    script = "sys.modules.update(numpy=None, tokenizers=None, jinja2=None); import spotweld\n"
    script += "print(spotweld.load(sys.argv[1]).generate([[3, 4]], max_new_tokens=4))"
    assert json.loads(without_torch(script, path).stdout) == want
    printed = native("generate", path, "--tokens", "3,4", "--settings", '{"max_new_tokens": 4}')
    assert [*map(int, printed.split())] == want[0][2:]
    assert "python -m spotweld generate" in native("generate", path, "Hi", status=1)


def test_the_command_compiles_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make("gpt2", num_hidden_layers=1)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained("tiny.v1")
    tiny_models.tokenizer().save_pretrained("tiny.v1")
    compile_command.run(["tiny.v1", "--max-length", "40", "--target", "avx2"])
    assert generate("tiny.v1.weld", "Hi", "-n", 7).stdout == reply(model, [{"role": "user", "content": "Hi"}]) + "\n"
    with pytest.raises(ValueError, match=r"no config\.json"):
        compile_command.run(["."])


def test_the_c_library(model, path):
    library = ctypes.CDLL(str(PACKAGE / "lib" / "libspotweld_runtime.so"))
    library.spotweld_own_session.restype, library.spotweld_last_error.restype = ctypes.c_void_p, ctypes.c_char_p
    program, stop, heard = ctypes.c_void_p(), ctypes.c_int(-1), []
    assert library.spotweld_load(bytes(path), ctypes.byref(program)) == 0
    session = ctypes.c_void_p(library.spotweld_own_session(program))

    def run(tokens, settings=None, most=99):
        heard.clear()
        kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)
        callback = kind(lambda context, row, token: heard.append((row, token)) or len(heard) == most)
        ids, count = (ctypes.c_int64 * len(tokens))(*tokens), ctypes.c_size_t(len(tokens))
        status = library.spotweld_generate(session, ids, count, settings, callback, None, ctypes.byref(stop))
        return (status, library.spotweld_last_error().decode()) if status else (stop.value, list(heard))

    want = [(0, token) for token in model.generate(torch.tensor([[3, 4]]))[0, 2:].tolist()]
    assert run([3, 4]) == (1, want)
    assert run([3, 4], most=2) == (4, want[:2])
    assert run([3, 4], b'{"eos_token_id": %d}' % want[0][1]) == (0, want[:1])
    assert run([3] * (CAPACITY - 1), b'{"min_new_tokens": 5}')[0] == 2
    assert {row for row, _ in run([3], b'{"do_sample": true, "num_return_sequences": 3}')[1]} == {0, 1, 2}
    assert run([3], b'{"top_q": 1}') == (4, 'generate has no setting "top_q"')
    assert run([3], b"[" * 100) == (4, "the settings nest too deeply")
    assert run([]) == (4, "'input_ids' is empty")
    assert run([3], b'{"num_beams": 2}')[0] == 3
    assert run([VOCABULARY])[0] == 5
    assert library.spotweld_session_reset(session) == 0
    assert run([3, 4]) == (1, want)
    library.spotweld_free(program)


@pytest.mark.skipif(shutil.which("cc") is None, reason="it needs a C compiler")
def test_the_example_in_c(model, path, tmp_path):
    source, libraries = Path(__file__).parents[3] / "examples" / "c" / "continue.c", PACKAGE / "lib"
    flags = [f"-I{PACKAGE / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lspotweld_runtime"]
    subprocess.run(["cc", "-Wall", "-Werror", source, "-o", tmp_path / "continue", *flags], check=True)
    printed = subprocess.run([tmp_path / "continue", path, "3", "4"], capture_output=True, check=True).stdout
    assert [*map(int, printed.split())] == model.generate(torch.tensor([[3, 4]]), max_new_tokens=32)[0, 2:].tolist()
