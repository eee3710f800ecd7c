"""Starting real servers on loopback, and writing a Llama as the GGUF file that they read."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest
import transformers


def write_gguf(name, path):
    """Write SmolLM2, or another Llama with its tokenizer, in float32."""
    gguf = pytest.importorskip("gguf")

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(name)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids, kinds = range(config.vocab_size), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([kinds.CONTROL if n in special else kinds.NORMAL for n in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbours, not a head's halves
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, port, health="/health", **variables):
    """Run a server until the block ends, and give its address once it answers."""
    root = f"http://127.0.0.1:{port}"
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables) as server:
        try:
            while not _is_up(root + health):
                assert server.poll() is None
                time.sleep(0.5)
            yield f"{root}/v1"
        finally:
            server.terminate()


def _is_up(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False
