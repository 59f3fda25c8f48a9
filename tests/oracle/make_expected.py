"""Writes expected/ with transformers, so that the tests themselves need no PyTorch.

usage: make_expected.py [NAME | default-model=FOLDER | real-gpt2=FOLDER]...

With no argument it writes the files of all the small models.

A model's file starts with transformers' own mean and worst log-probability error in each 16-bit
type. Each line after that is one prompt's greedy tokens in fp32, with their log-probabilities and
their margins over the runner-up.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import tokenizers

import cases
import reference
from tiny_model import make_tiny_model

NEW_TOKENS = 40


def write(name, lines):
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (cases.EXPECTED / f"{name}.jsonl").write_text(text)


def rounded(values):
    return [round(value, 5) for value in values.tolist()]


def expect(folder, prompts):
    exact = reference.load(folder, "fp32")
    sequences = [(prompt, reference.greedy(exact, prompt, NEW_TOKENS)) for prompt in prompts]
    scores = [reference.score(exact, [sequence]) for sequence in sequences]
    errors = {}
    for dtype in ["fp16", "bf16"]:
        model = reference.load(folder, dtype)
        off = [
            error
            for sequence, truth in zip(sequences, scores, strict=True)
            for error in rounded(
                (reference.score(model, [sequence]).logprobs - truth.logprobs).abs()
            )
        ]
        errors[dtype] = {"mean": round(sum(off) / len(off), 6), "worst": max(off)}
    return errors, [
        {
            "token_ids": tokens,
            "logprobs": rounded(s.logprobs),
            "margins": rounded(s.best - s.second),
        }
        for (_, tokens), s in zip(sequences, scores, strict=True)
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


def expect_named(name, real_folder, scratch):
    if name == "rope":
        return [expect_rope(scratch, *item) for item in cases.ROPE_CONFIGS.items()]
    if real_folder:
        return expect_real(real_folder, cases.REAL_PROMPTS[name])
    errors, lines = expect(cases.make_case(scratch, name), cases.tiny_prompts())
    return [errors, *lines]


def main():
    for argument in sys.argv[1:] or ["rope", *cases.TINY_MODELS, *cases.FAMILY_MODELS]:
        name, _, real_folder = argument.partition("=")
        with tempfile.TemporaryDirectory() as scratch:
            write(name, expect_named(name, real_folder, scratch))


if __name__ == "__main__":
    main()
