"""Ranks sentences by how near they are in meaning to a query, with the MiniLM embedding model.

    pip install huggingface_hub tokenizers
    python examples/rank_sentences.py ["a query" ["a sentence" ...]]

The first run downloads the model, which is 90 MB.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fusewright as fw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my program run faster?"
SENTENCES = [
    "The cat fell asleep on the windowsill.",
    "Profile the code first, then optimize its hottest loops.",
    "She runs five kilometres every morning.",
    "A compiler can speed up software by fusing operations.",
    "Bake the bread for forty minutes.",
]


def embed(texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the mean over its tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest, rather than to the file's fixed length
    model = fw.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    encodings = tokenizer.encode_batch(texts)
    ids = np.array([each.ids for each in encodings], np.int64)
    mask = np.array([each.attention_mask for each in encodings], np.int64)
    (tokens,) = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    query, sentences = sys.argv[1] if sys.argv[1:] else QUERY, sys.argv[2:] or SENTENCES
    vectors = embed([query, *sentences])
    print(query)
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True), reverse=True):
        print(f"{similarity:6.2f}  {sentence}")


if __name__ == "__main__":
    main()
