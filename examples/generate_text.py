"""Answers a question with a small language model, token by token.

    pip install huggingface_hub tokenizers
    python examples/generate_text.py ["a question"] [--model REPOSITORY_OR_FOLDER] [--file onnx/model_q4.onnx]

The first run downloads SmolLM2 in 4 bits. Any decoder serves whose inputs are named as Optimum names them, and whose
chats are in ChatML, as Qwen's are too. It needs a tokenizer.json and a config.json beside it.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import fusewright as fw

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def generate(model, config: dict, prompt: list[int]) -> Iterator[int]:
    """The likeliest next token, again and again."""
    inputs, outputs = {each.name: each for each in model.get_inputs()}, [each.name for each in model.get_outputs()]
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    heads = config.get("num_key_value_heads") or config["num_attention_heads"]
    past = {
        name: np.zeros((1, heads, 0, size), np.float16 if "16" in each.type else np.float32)
        for name, each in inputs.items()
        if name.startswith("past_key_values")
    }
    tokens, length = prompt, len(prompt)
    while True:
        feeds = past | {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(tokens), length, dtype=np.int64)[None],
        }
        results = dict(zip(outputs, model.run(None, {name: feeds[name] for name in inputs}), strict=True))
        # Keys and values that are fed back as they were given grow in place.
        past = {name: results[name.replace("past_key_values", "present")] for name in past}
        tokens, length = [int(results["logits"][0, -1].argmax())], length + 1
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    parser.add_argument("--file", default="onnx/model_q4.onnx", help="the decoder, within that")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        wanted = [f"{options.file}*", "tokenizer.json", "config.json"]
        folder = Path(snapshot_download(options.model, allow_patterns=wanted))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    prompt = tokenizer.encode(CHAT.format(options.question)).ids

    answer, shown, times = [], "", []
    for token in generate(fw.load(folder / options.file), config, prompt):
        times.append(time.perf_counter())
        if len(answer) == options.tokens or token in np.ravel(config["eos_token_id"]):
            break
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")  # a token may end within a character
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(f"\n({len(answer)} tokens, {len(answer) / max(times[-1] - times[0], 1e-9):.0f} a second)")


if __name__ == "__main__":
    main()
