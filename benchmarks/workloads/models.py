"""Modules with real architectures and random weights, so that nothing is downloaded."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workloads.kernels import rotate
from benchmarks.workloads.workload import Workload

_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
_LLAMA_135M = {
    "vocab_size": 49152,
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "use_cache": False,
}
_RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}


class _MainResult(nn.Module):
    """A Transformers model as a function from one tensor to its logits or last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Tensor) -> Any:
        return self.model(batch)[0]


def _transformers(architecture: str, batch: Tensor, **settings: object) -> Workload:
    import transformers  # It takes seconds, which a run of kernels need not pay.

    model = getattr(transformers, architecture)
    return Workload(_MainResult(model(model.config_class(**settings))).eval(), (batch,))


def _text(tokens: int, batch: int = 1) -> Tensor:
    return torch.randint(1000, (batch, tokens))


def _images(batch: int = 1) -> Tensor:
    return torch.randn(batch, 3, 224, 224)


def minilm() -> Workload:
    return _transformers("BertModel", _text(32), **_MINILM)


def bert_base() -> Workload:
    return _transformers("BertModel", _text(128))


def gpt2() -> Workload:
    return _transformers("GPT2LMHeadModel", _text(64), use_cache=False)


def llama_135m() -> Workload:
    return _transformers("LlamaForCausalLM", _text(16), **_LLAMA_135M)


def prompt() -> Workload:
    """The layers of `llama_135m` read 512 tokens."""
    return _transformers("LlamaModel", _text(512), **_LLAMA_135M)


def resnet50() -> Workload:
    return _transformers("ResNetModel", _images())


def mobilenet_v2() -> Workload:
    # With the default range the activations shrink to nothing, and comparing results would prove nothing.
    return _transformers("MobileNetV2Model", _images(), initializer_range=0.2)


def minilm_batch8() -> Workload:
    return _transformers("BertModel", _text(64, batch=8), **_MINILM)


def resnet18_batch8() -> Workload:
    return _transformers("ResNetModel", _images(batch=8), **_RESNET18)


def bert_odd() -> Workload:
    sizes = {"hidden_size": 7 * 53, "num_attention_heads": 7, "intermediate_size": 1201, "num_hidden_layers": 4}
    return _transformers("BertModel", _text(77, batch=3), **sizes)


def vit_small() -> Workload:
    return _transformers("ViTModel", _images(), hidden_size=384, intermediate_size=1536, num_attention_heads=6)


class _DecoderLayer(nn.Module):
    """One token through a Llama-style layer, whose key and value go into the cache at `position`."""

    def __init__(self, width: int, cached_width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.merge = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, cached_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, token: Tensor, position: Tensor, angles: Tensor, keys: Tensor, values: Tensor) -> Any:
        _, _, capacity, head_width = keys.shape
        normed = self.attention_norm(token)
        query, key, value = (
            project(normed).view(1, -1, 1, head_width) for project in (self.query, self.key, self.value)
        )
        query, key = (rotate(heads, angles.cos(), angles.sin()) for heads in (query, key))
        keys.index_copy_(2, position, key)
        values.index_copy_(2, position, value)
        seen = (torch.arange(capacity) <= position).unsqueeze(0)
        attended = functional.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)
        token = token + self.merge(attended.reshape(token.shape))
        normed = self.mlp_norm(token)
        return token + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class _Decoder(nn.Module):
    def __init__(self, layers: int, width: int, cached_width: int, head_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_DecoderLayer(width, cached_width) for _ in range(layers))
        self.frequencies = nn.Buffer(torch.logspace(0, -4, head_width // 2).repeat(2))

    def forward(self, token: Tensor, position: Tensor, *caches: Tensor) -> Tensor:
        angles = position * self.frequencies
        for layer, keys, values in zip(self.layers, caches[::2], caches[1::2], strict=True):
            token = layer(token, position, angles, keys, values)
        return token


def decode_step(layers: int = 8, width: int = 1024, capacity: int = 1024, position: int = 1000) -> Workload:
    cached_heads, head_width = 4, 64
    decoder = _Decoder(layers, width, cached_heads * head_width, head_width).eval()
    caches = [torch.randn(1, cached_heads, capacity, head_width) for _ in range(2 * layers)]
    return Workload(decoder, (torch.randn(1, width), torch.tensor([position]), *caches), writes_arguments=True)


def decode_early() -> Workload:
    """The cache is mostly empty."""
    return decode_step(capacity=16384, position=100)


def linear_bf16() -> Workload:
    return Workload(nn.Linear(4096, 4096, dtype=torch.bfloat16).eval(), (torch.randn(16, 4096, dtype=torch.bfloat16),))


def linear_64() -> Workload:
    return Workload(nn.Linear(4096, 4096).eval(), (torch.randn(64, 4096),))


def linear_512() -> Workload:
    return Workload(nn.Linear(1024, 1024).eval(), (torch.randn(512, 1024),))


class _Loss(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, batch: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.classifier(batch), labels)


def _trained(classifier: Workload, classes: int, optimizer: Any) -> Workload:
    assert isinstance(classifier.program, nn.Module)
    (batch,) = classifier.arguments
    return Workload(_Loss(classifier.program).train(), (batch, torch.randint(classes, (len(batch),))), False, optimizer)


def minilm_adamw() -> Workload:
    # Without dropout, whose masks differ between contenders, so that their losses can be compared.
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = _transformers("BertForSequenceClassification", _text(64, batch=8), num_labels=2, **_MINILM, **plain)
    return _trained(model, 2, functools.partial(torch.optim.AdamW, lr=1e-5))


def resnet18_sgd() -> Workload:
    model = _transformers("ResNetForImageClassification", _images(batch=8), num_labels=1000, **_RESNET18)
    return _trained(model, 1000, functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.9))


class _NextToken(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, text: Tensor) -> Tensor:
        return functional.cross_entropy(self.decoder(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def decoder_adamw() -> Workload:
    """A small Llama, on 2,048 tokens."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = _transformers("LlamaForCausalLM", _text(2049), vocab_size=4096, use_cache=False, **sizes)
    assert isinstance(model.program, nn.Module)
    optimizer = functools.partial(torch.optim.AdamW, lr=1e-5)
    return Workload(_NextToken(model.program).train(), model.arguments, False, optimizer)


COMMON = (minilm, bert_base, gpt2, llama_135m, resnet50, mobilenet_v2)
EXTRA = (linear_bf16, decode_step, decode_early, bert_odd, minilm_batch8, resnet18_batch8, vit_small)
TRAINED = (minilm_adamw, resnet18_sgd, decoder_adamw)
