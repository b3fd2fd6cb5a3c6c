"""Tiny checkpoints, written by transformers itself, with a byte-level tokenizer."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
END_OF_TEXT, END_OF_TURN = 256, 257
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": None,
}


def longrope(pairs=8, original=16, kind="longrope", key="type"):
    """Config values for LongRoPE, with every factor different."""
    return {
        "original_max_position_embeddings": original,
        "max_position_embeddings": original * 32,
        "rope_scaling": {
            key: kind,
            "short_factor": [1 + 0.1 * pair for pair in range(pairs)],
            "long_factor": [3 + 1.5 * pair for pair in range(pairs)],
        },
    }


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def write_checkpoint(folder, layout="phi3", seed=0, **settings):
    """Saves config.json as given, in its older spellings too. Returns transformers' model."""
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"model_type": layout} | SIZES | settings)
    (folder / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, trust_remote_code=False
    )
    # Large weights, and gains and biases off their defaults, make every mistake show.
    for name, tensor in model.requires_grad_(False).named_parameters():
        if tensor.dim() == 2:
            tensor.normal_(0, 1.3 * tensor.shape[1] ** -0.5)
        else:
            tensor.normal_(0 if name.endswith("bias") else 1, 0.2)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    write_tokenizer(folder)
    return model.eval()


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def reference_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def reference_greedy(model, ids, count):
    """Without a cache, so that nothing of an earlier step can linger."""
    ids = list(ids)
    for step in range(count):
        ids.append(int(reference_logits(model, ids)[-1].argmax()))
        if ids[-1] in (END_OF_TEXT, END_OF_TURN):
            return ids[-(step + 1) :]
    return ids[-count:]


def mean_kl(reference, logits):
    target, other = reference.log_softmax(-1), logits.log_softmax(-1)
    return float(torch.nn.functional.kl_div(other, target, reduction="batchmean", log_target=True))


def edit_config(folder, drop=(), **changes):
    path = folder / "config.json"
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: values[key] for key in values if key not in drop}))


def transformers_model(folder):
    """As transformers reads the folder's own files."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False
    )
    return model.requires_grad_(False)


def distance(expected, logits):
    return float((expected - logits).abs().max())


def assert_greedy(model, prompt, new_ids):
    """Each new token is the model's best, but for a tie that rounding may settle either way."""
    for step, token in enumerate(new_ids):
        logits = model.logits([*prompt, *new_ids[:step]])[-1]
        assert logits[token] > logits.max() - 0.03
