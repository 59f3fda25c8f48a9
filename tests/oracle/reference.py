"""transformers as the reference: what it computes in fp32, and how far off it is in 16 bits."""

from dataclasses import dataclass

import torch
import transformers

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOKENS_A_PASS = 8192

transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)


def load(folder, dtype, device="cpu"):
    """Each type is loaded afresh: converting a loaded model would round RoPE's frequencies too."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=DTYPES[dtype], output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.to(device).eval()


def greedy(model, prompt, count):
    """Ignores the end of the sequence, and whatever generation_config.json asks for."""
    tokens, new, cache = [], prompt, None
    for _ in range(count):
        step = model(torch.tensor([new]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        new, cache = [int(step.logits[0, -1].argmax())], step.past_key_values
        tokens += new
    return tokens


@dataclass
class Scores:
    """One value for each generated token, over all the sequences in order."""

    logprobs: torch.Tensor
    best: torch.Tensor  # the log-probability of the likeliest token there
    second: torch.Tensor


def _score_together(model, sequences):
    """Padding goes on the right, where causal attention keeps it from every real token."""
    whole = [prompt + tokens[:-1] for prompt, tokens in sequences]
    width = max(map(len, whole))
    padded = torch.tensor([ids + [0] * (width - len(ids)) for ids in whole], device=model.device)
    hidden = model.base_model(padded, use_cache=False).last_hidden_state
    rows = torch.cat([hidden[i, len(p) - 1 : len(whole[i])] for i, (p, _) in enumerate(sequences)])
    chosen = torch.tensor([token for _, tokens in sequences for token in tokens]).to(model.device)
    for part, tokens in zip(rows.split(512), chosen.split(512), strict=True):
        logprobs = model.get_output_embeddings()(part).float().log_softmax(-1)
        yield torch.cat([logprobs.gather(1, tokens[:, None]), logprobs.topk(2).values], 1)


def score(model, sequences):
    """Scores (prompt ids, generated ids) pairs."""
    size = max(1, TOKENS_A_PASS // max(len(prompt) + len(tokens) for prompt, tokens in sequences))
    groups = [sequences[start : start + size] for start in range(0, len(sequences), size)]
    parts = [part for group in groups for part in _score_together(model, group)]
    return Scores(*torch.cat(parts).cpu().double().T)
