"""Tiny transformers models with random weights, which are large enough for every token to depend on the context."""

import tokenizers
import torch
import transformers

VOCABULARY = 96
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DENSE = _PLAIN | {"intermediate_size": 48}
_GROUPED = _DENSE | {"num_key_value_heads": 2, "head_dim": 8}
_WINDOW = _GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BOTH = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "decoder_start_token_id": 1}
_BOTH |= {
    f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in (("attention_heads", 4), ("ffn_dim", 48))
}

# By transformers' model type. The tests run these, and `./dev check-generation` also runs the next table.
TESTED = {
    "llama": _GROUPED,
    "gpt2": _PLAIN,
    "qwen3": _GROUPED,
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW,
    "phi": _DENSE,
    "mixtral": _GROUPED | {"num_local_experts": 4, "sliding_window": 5},
    "opt": _PLAIN | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt_neox": _DENSE,
    "bloom": _PLAIN,
    "t5": _T5,
    "whisper": _BOTH
    | {"num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 64, "begin_suppress_tokens": [2, 9]},
}
MORE = {
    **dict.fromkeys(
        "qwen2 gemma phi3 olmo olmo2 granite cohere starcoder2 stablelm smollm3 glm4 helium".split(),  # noqa: SIM905
        _GROUPED,
    ),
    "mistral": _GROUPED | {"sliding_window": 4},
    "cohere2": _WINDOW,
    "gpt_oss": _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4},
    "olmoe": _DENSE | {"num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _DENSE
    | _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "falcon": _PLAIN,
    "gptj": _PLAIN | {"rotary_dim": 4},
    "codegen": _PLAIN | {"rotary_dim": 4},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 4}
    | {"attention_types": [[["global", "local"], 1]]},
    "gpt_bigcode": _PLAIN,
    "mpt": _PLAIN,
    "biogpt": _DENSE,
    "xglm": _PLAIN | {"ffn_dim": 48},
    "mt5": _T5,
    "bart": _BOTH,
    "marian": _BOTH | {"decoder_vocab_size": VOCABULARY, "forced_eos_token_id": 2},
    "pegasus": _BOTH,
    "m2m_100": _BOTH,
}


def make(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **(TOKENS | (TESTED | MORE)[kind] | changes))
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = (transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else auto).from_config(config)
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=0.1 if weight.shape[0] == VOCABULARY else 0.3)
    return model.eval()


def inputs_for(model, rows, length, seed=0):
    """Each row has more padding on its left than the one before."""
    generator = torch.Generator().manual_seed(seed)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(rows, 8, 24, generator=generator)}
    mask = torch.arange(length) >= (torch.arange(rows)[:, None] % length)
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


@torch.no_grad()
def compare_with_eager(model, compiled):
    """The shapes reach each variant, and pass the sliding windows."""
    for seed, (rows, length) in enumerate([(1, 1), (1, 9), (3, 7), (4, 2)]):
        inputs = inputs_for(model, rows, length, seed)
        settings = {"do_sample": False, "min_new_tokens": 10, "max_new_tokens": 10}
        assert compiled.generate(**inputs, **settings).tolist() == model.generate(**inputs, **settings).tolist()
        shown = inputs["attention_mask"].bool() if not model.config.is_encoder_decoder else slice(None)
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.arange(3, 3 + 6 * rows).view(rows, 6)
        torch.testing.assert_close(
            compiled(**inputs).logits[shown], model(**inputs).logits[shown], atol=2e-4, rtol=1e-4
        )


TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("no such role") }}{% endif %}
{{ message.role[0] }}:{% generation %}{{ message.content }}{% endgeneration %}|{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""


def tokenizer(template=TEMPLATE):
    """A token for each printable character but two."""
    words = ["<pad>", "<s>", "</s>", *map(chr, range(32, 29 + VOCABULARY))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: k for k, word in enumerate(words)}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), words, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, padding_side="left", **special
    )
