"""`spotweld generate` for text. It needs neither torch nor transformers."""

import argparse
import contextlib
import importlib
import json
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from spotweld._base.errors import UnsupportedError
from spotweld._runtime import generating, loaded_program
from spotweld._runtime.text import Tokenizer

_SAMPLING: dict[str, tuple[type, str]] = {
    "temperature": (float, "higher is more random, and 0 is greedy"),
    "top_k": (int, "sample among so many of the best tokens"),
    "top_p": (float, "sample among the best tokens that have this much probability"),
    "min_p": (float, "sample among tokens that are at least this fraction as likely as the best"),
}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not steer the terminal.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "spotweld generate",
        description="Answer a prompt, or without one hold a conversation. Settings default to the model's own. "
        "A .weld file holds machine code: run only one that you trust.",
        epilog="With --tokens 1,403,29 in place of a prompt, it takes and prints token ids.",
        allow_abbrev=False,
    )
    parser.add_argument("file", help="a .weld file from `spotweld compile`")
    parser.add_argument("prompt", nargs="?", help="the text, or - for the standard input")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("-n", "--max-new-tokens", type=int, metavar="N", help="by default, until the answer ends")
    for name, (kind, words) in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="X", help=words)
    parser.add_argument("--repetition-penalty", type=float, metavar="X", help="above 1 discourages repeating tokens")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    parser.add_argument("--settings", metavar="JSON", default="{}", help="""others, as '{"no_repeat_ngram_size": 3}'""")
    parser.add_argument(
        "--threads", type=int, default=0, metavar="N", help="by default OMP_NUM_THREADS, or else all processors"
    )
    parser.add_argument("--mmap", action="store_true", help="map the file, which must then not be written to")
    return parser


def _settings(arguments: argparse.Namespace, capacity: int) -> dict[str, Any]:
    names = (*_SAMPLING, "repetition_penalty", "seed", "max_new_tokens")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if given.keys() & _SAMPLING.keys():
        given["do_sample"] = given.get("temperature") != 0
    try:
        more = json.loads(arguments.settings)
    except (RecursionError, ValueError):
        more = None
    if not isinstance(more, dict):
        raise ValueError(f"--settings is {arguments.settings!r}, but must be a JSON object")
    if more.get("num_return_sequences", 1) != 1:
        raise ValueError("the command prints one answer, so num_return_sequences must be 1")
    return {"max_new_tokens": None if "max_length" in more else capacity, "num_return_sequences": 1} | more | given


class _Printer:
    """Prints text as its tokens come. A character may take several, and a token's text depends on the one before."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._window = list(before[-4:])  # The tokens that were last printed, and then those that were not.
        self._printed = len(self._window)
        self.text = ""
        self.times = [time.perf_counter()]

    def add(self, tokens: list[int]) -> None:
        self.times.append(time.perf_counter())
        self._window += tokens
        self.flush(is_last=False)

    def flush(self, is_last: bool) -> None:
        old, new = (self._tokenizer.decode(x, True) for x in (self._window[: self._printed], self._window))
        if len(new) > len(old) and (is_last or not new.endswith("\N{REPLACEMENT CHARACTER}")):
            added = new[len(old) :]
            self.text += added
            print(_CONTROLS.sub("", added) if sys.stdout.isatty() else added, end="", flush=True)
            self._window = self._window[self._printed :]
            self._printed = len(self._window)


class _Chat:
    def __init__(self, arguments: argparse.Namespace) -> None:
        module = loaded_program.load(arguments.file, arguments.mmap)
        self._generator = module._generator
        if self._generator.source not in (None, "input_ids"):
            raise UnsupportedError(f"the model takes {self._generator.source}, and no text; use Python or C")
        self._tokenizer = module.tokenizer
        self._settings = _settings(arguments, self._generator.native.capacity)
        self._is_raw = arguments.raw or self._tokenizer.chat_template is None
        if self._is_raw and arguments.system is not None:
            raise ValueError("--system needs a chat template, which this model lacks or --raw has turned off")
        self._opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self._threads: int = arguments.threads
        self._messages: list[dict[str, str]] = []

    def forget(self) -> None:
        self._messages = []

    def answer(self, text: str) -> None:
        """An answer that is interrupted counts as far as it got."""
        messages = [*self._messages, {"role": "user", "content": text}]
        if self._is_raw:
            tokens = self._tokenizer.encode(text)
        else:
            tokens = self._tokenizer.apply_chat_template(self._opening + messages, add_generation_prompt=True)
        if not tokens:
            raise ValueError("the prompt is empty")
        source = self._generator.source
        prompt = self._generator.take_prompt({"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]})
        printer = _Printer(self._tokenizer, tokens if self._is_raw and source is None else [])
        try:
            with warnings.catch_warnings(record=True) as notes:
                warnings.simplefilter("always")
                generated = generating.run(
                    self._generator.native, prompt, self._settings, None, printer.add, self._threads
                )
        finally:
            if len(printer.times) > 1:
                printer.flush(is_last=True)
                print(flush=True)
                self._messages = [*messages, {"role": "assistant", "content": printer.text}]
        for note in notes:
            print(f"spotweld: {note.message}", file=sys.stderr)
        _report(len(tokens), 0 if source else generated.reused, printer.times)


def _report(prompt: int, reused: int, times: Sequence[float]) -> None:
    cached = f", after {reused} from the cache" if reused else ""
    speed = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    reading = f"Read {prompt - reused} tokens at {(prompt - reused) / (times[1] - times[0]):.0f} tokens/s{cached}"
    print(f"{reading}. Generated {len(times) - 1}{speed}.", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")
    print("Ctrl-C stops an answer, /reset starts over, and Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("\n> ")
    print()


def _converse(chat: _Chat) -> None:
    """At a terminal, the conversation outlives an error or Ctrl-C."""
    is_typed = sys.stdin.isatty()
    for line in map(str.strip, _typed_lines() if is_typed else sys.stdin):
        try:
            if line == "/reset":
                chat.forget()
            elif line:
                chat.answer(line)
        except (KeyboardInterrupt, ValueError) as error:
            if not is_typed:
                raise
            print(f"spotweld: {str(error) or 'stopped'}", file=sys.stderr)


def run(words: Sequence[str]) -> None:
    parser = _parser()
    arguments = parser.parse_intermixed_args(words)
    if not 0 <= arguments.threads <= 1024:
        parser.error("--threads must be from 1 to 1024")
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    chat = _Chat(arguments)
    if arguments.prompt is None:
        _converse(chat)
    else:
        chat.answer(sys.stdin.read() if arguments.prompt == "-" else arguments.prompt)
