"""Compiles SmolLM2 into one file, and holds a conversation from that file."""

import sys
from typing import Any

import transformers

import spotweld

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
compiled = spotweld.for_generation(model, max_length=2048, quantize="int8")
compiled.save("chat.weld", tokenizer=transformers.AutoTokenizer.from_pretrained(MODEL))

# The rest needs neither torch nor transformers. Each turn reads only what is new.
chat = spotweld.load("chat.weld")
messages: list[dict[str, Any]] = []
for question in sys.argv[1:] or ["What is the capital of France?", "Which river flows through it?"]:
    messages.append({"role": "user", "content": question})
    prompt = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    (tokens,) = chat.generate([prompt], max_new_tokens=60)
    answer = chat.tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    print(f"> {question}\n{answer}\n")
