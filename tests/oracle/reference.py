"""transformers as the reference: what it computes in fp32, and how far off it is in 16 bits."""

from dataclasses import dataclass

import torch
import transformers

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOKENS_A_PASS = 8192

transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)


def input_axis(model, weight):
    return -2 if weight.ndim == 3 and model.config.model_type == "gpt_oss" else -1


def _round_to_fp8(values, axis):
    scale = values.float().abs().amax(axis, keepdim=True).clamp(min=1e-30) / 448
    return ((values / scale).to(torch.float8_e4m3fn).float() * scale).to(values.dtype)


def load(folder, dtype, device="cpu", quantization=None):
    """Each type is loaded afresh: converting a loaded model would round RoPE's frequencies too."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=DTYPES[dtype], output_loading_info=True, experts_implementation="eager"
    )
    assert not report["missing_keys"], report
    for name, weight in model.to(device).named_parameters():
        if quantization and name.endswith(("_proj.weight", "_proj")):
            weight.copy_(_round_to_fp8(weight, input_axis(model, weight)))
    return model.eval()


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
        logits = model.get_output_embeddings()(part) / getattr(model.config, "logits_scaling", 1)
        if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        logprobs = logits.float().log_softmax(-1)
        yield torch.cat([logprobs.gather(1, tokens[:, None]), logprobs.topk(2).values], 1)


def score(model, sequences):
    """Scores (prompt ids, generated ids) pairs."""
    size = max(1, TOKENS_A_PASS // max(len(prompt) + len(tokens) for prompt, tokens in sequences))
    groups = [sequences[start : start + size] for start in range(0, len(sequences), size)]
    parts = [part for group in groups for part in _score_together(model, group)]
    return Scores(*torch.cat(parts).cpu().double().T)


def expert_count(model):
    counts = [getattr(model.config, key, None) for key in ["num_local_experts", "num_experts"]]
    return counts[0] or counts[1] or 0


class _LinearLayers(torch.overrides.TorchFunctionMode):
    """Has `run` stand in for each linear layer, those inside a stack of experts too."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def __torch_function__(self, function, types, args=(), kwargs=None):
        chosen = self.run if function is torch.nn.functional.linear else function
        return chosen(*args, **(kwargs or {}))


def router_margins(model, tokens):
    """For each token, the least gap in any layer between the logits of the last expert that it
    chooses and of the first that it does not. A router is known by its number of outputs."""
    margins = []
    chosen = getattr(model.config, "top_k_experts", None) or model.config.num_experts_per_tok

    def run(x, weight, bias=None):
        out = torch.nn.functional.linear(x, weight, bias)
        if len(weight) == expert_count(model):
            top = out.reshape(len(tokens), -1).topk(chosen + 1).values
            margins.append(top[:, -2] - top[:, -1])
        return out

    with _LinearLayers(run):
        model.base_model(torch.tensor([tokens], device=model.device), use_cache=False)
    return torch.stack(margins).amin(0).cpu()


def fp8_activations(model):
    """A context in which the inputs of the layers' projections are rounded to FP8, with a scale for
    each token. Routers and the output layer keep theirs."""

    def run(x, weight, bias=None):
        if len(weight) not in [1, expert_count(model), model.config.vocab_size]:
            x = _round_to_fp8(x, -1)
        return torch.nn.functional.linear(x, weight, bias)

    return _LinearLayers(run)


class Fp8Cache(torch.overrides.TorchFunctionMode):
    """A context in which attention's keys and values are rounded to FP8. Each token's head has the
    checkpoint's scale if that clips nothing. Otherwise it has the multiple of it, by a power of two
    and 1, 1.25, 1.5 or 1.75, that rounds its largest element best."""

    def __init__(self, checkpoint_scale):
        super().__init__()
        self.least = checkpoint_scale or 2**-20
        self.calls = 0

    def _rounded(self, x):
        largest = x.float().abs().amax(-1, keepdim=True)
        bases = self.least * torch.tensor([1, 1.25, 1.5, 1.75], device=x.device)
        scales = bases * (largest / (448 * bases)).log2().ceil().clamp(min=0).exp2()
        off = ((largest / scales).to(torch.float8_e4m3fn).float() * scales - largest).abs()
        scale = scales.gather(-1, off.argmin(-1, keepdim=True))
        scale = scale.where(largest > 448 * self.least, self.least)
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.scaled_dot_product_attention:
            self.calls += 1
            args = (args[0], self._rounded(args[1]), self._rounded(args[2]), *args[3:])
        return function(*args, **(kwargs or {}))
