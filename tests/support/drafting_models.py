"""Tiny models for the tests of speculation. Their weights are all zero."""

from tests.support import hollow
from tests.support import hollow_shapes as shapes

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]


def write(path, model=None, tokens=TOKENS, **tokenizer):
    model = model or shapes.llama(2, 64, 4, 2, 64, len(tokens), 4096)
    tokenizer = {"model": "llama", "tokens": tokens, "bos_token_id": 1} | tokenizer
    keys = {"general.architecture": model.architecture}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    keys |= {f"{model.architecture}.{key}": value for key, value in model.keys.items()}
    start, size = hollow.encode(keys, {name: (s, "F32") for name, s in model.tensors.items()})
    path.write_bytes(start.ljust(size, b"\0"))
    return path


def with_prediction_layer():
    """Qwen 3.5's layout: three recurrent blocks, one with attention, and one that predicts."""
    keys = shapes.qwen35_27b(prediction_blocks=1).keys | {
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "feed_forward_length": 512,
        "ssm.inner_size": 512,
        "ssm.group_count": 2,
        "ssm.time_step_rank": 4,
        "block_count": 5,
        "embedding_length": 256,
        "vocab_size": len(TOKENS),
    }
    model = shapes.Model("qwen35", 5, 256, len(TOKENS), 4096, keys)
    for block in range(5):
        model.norms(block, "attn_norm", "post_attention_norm")
        model.feed_forward(block, 512)
        if block >= 3:
            model.attention(block, 2, 1, 256, normed=True)
            model.add(block, attn_q=(256, 1024))
        else:
            model.add(block, attn_qkv=(256, 1024), attn_gate=(256, 512), ssm_out=(512, 256))
            model.add(block, ssm_alpha=(256, 4), ssm_beta=(256, 4))
            model.add(block, ssm_conv1d=(4, 1024), ssm_norm=(128,))
            model.add(block, "", **{"ssm_a": (4,), "ssm_dt.bias": (4,)})
    model.norms(4, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
    model.add(4, **{"nextn.eh_proj": (512, 256)})
    return model
