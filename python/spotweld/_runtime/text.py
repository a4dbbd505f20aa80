"""The tokenizer and chat template of a saved model. They need only the tokenizers and jinja2 packages."""

import datetime
import functools
import gzip
import importlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from spotweld._base.errors import UnsupportedError

TOKENIZER, CONFIG = "tokenizer.json.gz", "tokenizer_config.json.gz"
_MAX_UNPACKED_BYTES = 2**29  # Ten times the largest tokenizers.


def pack(value: Any) -> bytes:
    return gzip.compress(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(), mtime=0)


def _unpack(attachments: Mapping[str, bytes], name: str) -> str:
    if name not in attachments:
        raise UnsupportedError("the file has no tokenizer; save it with save(path, tokenizer=tokenizer)")
    try:
        stream = zlib.decompressobj(wbits=31)
        data = stream.decompress(attachments[name], _MAX_UNPACKED_BYTES)
        if stream.eof:
            return data.decode()
    except (zlib.error, UnicodeDecodeError):
        pass
    raise ValueError(f"the file's {name} is malformed")


def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"text needs the {module.partition('.')[0]} package: pip install 'spotweld[text]'") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _sandbox() -> Any:
    """With what transformers gives a template. The template comes from a file, so it may reach no more."""

    class Generation(_import("jinja2.ext").Extension):  # type: ignore[misc]
        """Its blocks mark the assistant's text for training."""

        tags = frozenset(["generation"])

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = _import("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


class Tokenizer:
    """Its methods follow transformers' tokenizers, for one text at a time."""

    def __init__(self, attachments: Mapping[str, bytes]) -> None:
        definition, config = _unpack(attachments, TOKENIZER), json.loads(_unpack(attachments, CONFIG))
        self.chat_template: str | None = config.pop("chat_template", None)
        self._special_tokens: dict[str, str] = config
        tokenizers = _import("tokenizers")
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The package raises nothing more specific.
            raise ValueError(f"tokenizers {tokenizers.__version__} cannot read the file's tokenizer: {error}") from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the text is not valid Unicode") from None
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids)
        return str(self._backend.decode([token for token in ids if token >= 0], skip_special_tokens))

    @functools.cached_property
    def _template(self) -> Any:
        return _sandbox().from_string(self.chat_template)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """Gives token ids, or text without `tokenize`. `variables`, such as `tools`, go to the template."""
        if self.chat_template is None:
            raise UnsupportedError("the model has no chat template; encode plain text instead")
        given = {"tools": None, "documents": None, **self._special_tokens, **variables}
        try:
            text = self._template.render(given, messages=conversation, add_generation_prompt=add_generation_prompt)
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            raise ValueError(f"the model's chat template fails: {error}") from None
        return self.encode(text, add_special_tokens=False) if tokenize else text
