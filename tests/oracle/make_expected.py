"""Writes expected/ with transformers, so that the tests themselves need no PyTorch.

usage: make_expected.py [NAME | default-model=FOLDER | real-gpt2=FOLDER]...

With no argument it writes the files of all the small models but those of make_quantized.py.

A model's file starts with transformers' own mean and worst log-probability error in each 16-bit
type, and for an FP8 model in fp16 with FP8 activations too. Each line after that is one prompt's
greedy tokens in fp32, with their log-probabilities and their margins over the runner-up.
"""

import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import tokenizers

import cases
import reference
from family_cases import EXPERT_MODELS, FAMILY_MODELS, ROPE_CONFIGS, TINY_MODELS
from quantized_cases import ALL_QUANTIZED, ON_LOAD_MODELS, QUANTIZED_MODELS, weights_of
from tiny_model import make_tiny_model

NEW_TOKENS = 40
LEAST_NEW_TOKENS = 12
ROUTER_MARGIN = 0.015  # several times what fp16 moves a tiny model's router


def write(name, lines):
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (cases.EXPECTED / f"{name}.jsonl").write_text(text)


def rounded(values):
    return [round(value, 5) for value in values.tolist()]


def avoid_ties(model, prompt):
    """Changes the prompt until no router is near a tie in it or in the first tokens after it, and
    ends the reply before the first that is. So no rounding can choose another expert."""
    generator, prompt = random.Random(len(prompt)), list(prompt)
    while True:
        near = (reference.router_margins(model, prompt) < ROUTER_MARGIN).nonzero()[:, 0].tolist()
        if not near:
            reply = reference.greedy(model, prompt, NEW_TOKENS)
            margins = reference.router_margins(model, prompt + reply)[len(prompt) :]
            clear = int((margins >= ROUTER_MARGIN).cumprod(0).sum())
            if clear >= LEAST_NEW_TOKENS:
                return prompt, reply[: clear + 1]
        for index in near or [-1]:
            prompt[index] = generator.randrange(280)


def own_errors(model, sequences, truths, context):
    with context:
        scores = [reference.score(model, [sequence]) for sequence in sequences]
    off = [
        error
        for score, truth in zip(scores, truths, strict=True)
        for error in rounded((score.logprobs - truth.logprobs).abs())
    ]
    return {"mean": round(sum(off) / len(off), 6), "worst": max(off)}


def expect(folder, prompts, fp8=False):
    exact = reference.load(folder, "fp32")
    mixture = reference.expert_count(exact) > 0
    sequences = [
        avoid_ties(exact, prompt)
        if mixture
        else (prompt, reference.greedy(exact, prompt, NEW_TOKENS))
        for prompt in prompts
    ]
    scores = [reference.score(exact, [sequence]) for sequence in sequences]
    models = {dtype: reference.load(folder, dtype) for dtype in ["fp16", "bf16"]}
    errors = {
        dtype: own_errors(model, sequences, scores, contextlib.nullcontext())
        for dtype, model in models.items()
    }
    if fp8:
        errors["fp8"] = own_errors(
            models["fp16"], sequences, scores, reference.fp8_activations(exact)
        )
    return errors, [
        {
            "token_ids": tokens,
            "logprobs": rounded(s.logprobs),
            "margins": rounded(s.best - s.second),
            **({"prompt_ids": prompt} if mixture else {}),
        }
        for (prompt, tokens), s in zip(sequences, scores, strict=True)
    ]


def expect_rope(folder, name, changes):
    model = reference.load(make_tiny_model(folder, **changes), "fp32")
    rope = model.base_model.rotary_emb
    return {
        "name": name,
        "weight_bytes": 2 * model.num_parameters(),
        "rope_magnitude": rope.attention_scaling,
        "rope_frequencies": [float(f"{value:.9g}") for value in rope.inv_freq.tolist()],
    }


def expect_real(folder, texts):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    prompts = [tokenizer.encode(text).ids for text in texts]
    errors, lines = expect(folder, prompts)
    for line, text, ids in zip(lines, texts, prompts, strict=True):
        line |= {"prompt": text, "prompt_ids": ids}
    return [errors, *lines]


def expect_tiny(name, folder):
    fp8 = name in ALL_QUANTIZED and weights_of(name) in ["fp8", "mixed"]
    errors, lines = expect(folder, cases.tiny_prompts(name), fp8)
    return [errors, *lines]


def expect_fp8_cache(folder, name, base, scale):
    """The errors of a simulated FP8 cache, on the tokens of the model's own file, and the widest
    margin at which it prefers another token. That happens only a few times in a run, so the margin
    is sought over eight runs, whose scales differ enough to round every value afresh."""
    folder = cases.make_case(folder, base)
    replies = [line["token_ids"] for line in cases.read_expected(base)[1:]]
    sequences = list(zip(cases.tiny_prompts(base), replies, strict=True))
    exact = reference.load(folder, "fp32")
    truths = [reference.score(exact, [sequence]) for sequence in sequences]
    saved_as = json.loads((folder / "config.json").read_text())["torch_dtype"]
    model = reference.load(folder, "fp16" if saved_as == "float16" else "bf16")
    with reference.Fp8Cache(scale) as cache:
        errors = own_errors(model, sequences, truths, contextlib.nullcontext())
    assert cache.calls > 0
    overturned = []
    for run in range(8):
        with reference.Fp8Cache((scale or 2**-20) * (1 + run / 37)):
            for sequence, truth in zip(sequences, truths, strict=True):
                score = reference.score(model, [sequence])
                overturned += rounded((truth.best - truth.second)[score.best > score.logprobs])
    return {"name": name, **errors, "overturned": max(overturned)}


def expect_named(name, real_folder, scratch):
    if name == "fp8-cache":
        return [
            expect_fp8_cache(Path(scratch) / case, case, *model)
            for case, model in cases.FP8_CACHE_CASES.items()
        ]
    if name == "rope":
        return [expect_rope(scratch, *item) for item in ROPE_CONFIGS.items()]
    if real_folder:
        return expect_real(real_folder, cases.REAL_PROMPTS[name])
    return expect_tiny(name, cases.make_reference(scratch, name))


def main():
    small = TINY_MODELS | FAMILY_MODELS | EXPERT_MODELS
    for argument in sys.argv[1:] or [
        "rope",
        *small,
        *QUANTIZED_MODELS,
        *ON_LOAD_MODELS,
        "fp8-cache",
    ]:
        name, _, real_folder = argument.partition("=")
        with tempfile.TemporaryDirectory() as scratch:
            write(name, expect_named(name, real_folder, scratch))


if __name__ == "__main__":
    main()
