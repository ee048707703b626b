"""Tiny random models with a real byte-level tokenizer, built without the network."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

EOS = "<|endoftext|>"  # id 0
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CORPUS = (
    "A cheap drafter guesses several tokens and the target model checks them in one pass. The quick brown fox "
    "jumps over the lazy dog. Rejected slots are overwritten later, so that rolling back costs nothing at all."
)
SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"


def tiny_tokenizer(corpus=CORPUS, chat_template=CHAT_TEMPLATE):
    """Another corpus gives another vocabulary of the same size."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([corpus], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.chat_template = chat_template
    assert len(tokenizer) == VOCAB_SIZE
    return tokenizer


def sentencepiece_tokenizer():
    """Like Llama 2's: it marks spaces, drops the first one, and falls back on bytes."""
    pieces = [EOS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)


def tiny_model(family="llama", seed=0, noise=0.0, **config):
    """An fp32 model whose text depends on its context. With `noise`, a partly right assistant for that seed."""
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    known = transformers.AutoConfig.for_model(family).to_dict()
    optional = {"intermediate_size": 96, "ffn_dim": 96, "word_embed_proj_dim": 64, "num_key_value_heads": 2}
    sizes |= {name: size for name, size in (optional | {"head_dim": 16}).items() if name in known}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | config))
    weights, noises = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed + 1)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=weights) + noise * torch.randn(
            parameter.shape, generator=noises
        )
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = 0.15 * values + (parameter.data if is_gain else 0)
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        model.get_input_embeddings().weight.data *= 8  # or the text soon repeats one token
    return model.float().eval().requires_grad_(False)


def tiny_checkpoint(folder, family="llama", seed=0, noise=0.0, tokenizer=None, **config):
    """Save a tiny model and its tokenizer, and return the folder's name."""
    tiny_model(family, seed, noise, **config).save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def greedy_reference(model, prompt_ids, count):
    """transformers' own greedy tokens, by uncached forward passes, ignoring end-of-text."""
    ids = list(prompt_ids)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt_ids) :]
