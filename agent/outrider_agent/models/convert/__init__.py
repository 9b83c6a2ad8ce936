"""Converts a Llama-architecture safetensors repository to GGUF, without PyTorch.

The tests hold its tensors and tokens to those of llama.cpp's convert_hf_to_gguf.py. Like that, it
ignores Mistral's sliding window. It differs on purpose in these ways:

- The model card's fields are left out.
- Further stop tokens in generation_config.json are kept, up to the three that GGUF holds.
- Without tokenizer.model, SentencePiece scores follow the order of the merges, and are not equal.
- A SentencePiece model that adds no leading space is marked so.
- A byte-level tokenizer that asks for no BOS token gets none, whatever its pre-tokenizer.
"""
