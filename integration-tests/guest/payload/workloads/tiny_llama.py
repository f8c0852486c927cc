"""Writes a small llama with random weights. Usage: tiny_llama.py FILE"""

import sys

import gguf
import numpy as np

WIDTH = 256
HIDDEN = 768
BLOCKS = 2
TOKENS = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]


def main() -> None:
    writer = gguf.GGUFWriter(sys.argv[1], "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(BLOCKS)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256)

    shapes: dict[str, tuple[int, ...]] = {
        "token_embd": (len(TOKENS), WIDTH),
        "output_norm": (WIDTH,),
    }
    for block in range(BLOCKS):
        layers = {f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        layers |= {f"ffn_{part}": (HIDDEN, WIDTH) for part in ("gate", "up")}
        layers["ffn_down"] = (WIDTH, HIDDEN)
        shapes |= {f"blk.{block}.{name}": shape for name, shape in layers.items()}
        shapes |= {f"blk.{block}.{part}_norm": (WIDTH,) for part in ("attn", "ffn")}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.05, shape).astype(np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
