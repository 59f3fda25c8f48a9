"""Runs a small task in lm-evaluation-harness, through the server and through transformers in fp32.

Usage: make check-lm_eval ARGS=MODEL_FOLDER

The server rounds to 16 bits, so its log-likelihoods may be off by twice as much as transformers'
own are in the same type.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from harness import Server

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Berlin"]),
    ("Water freezes when it gets", ["very cold", "hot", "a letter from its aunt"]),
    ("Two plus two equals", ["four", "22", "five and a half"]),
    ("def square(x):\n    return", ["x * x", "'naïve café' 🙂", "None"]),
    ("Once upon a time, there was a little", ["girl named Lily.", "of", "quarterly report"]),
    ("The cat chased the mouse. " * 20 + "The cat chased the", ["mouse.", "piano.", "猫"]),
    ("The opposite of up is", ["down", "upper", "blue"]),
    ("She opened her umbrella because it began to", ["rain", "multiply", "read the news"]),
]


def score(folder, backend, **arguments):
    """Each answer's log-likelihood and whether it is the greedy one; and the accuracy."""
    import datasets
    import lm_eval

    rows = [{"question": question, "answers": answers} for question, answers in QUESTIONS]
    (folder / "task.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = datasets.Dataset.from_json(str(folder / "task.jsonl"), cache_dir=str(folder))
    task = {
        "task": "local",
        "custom_dataset": lambda **_: {"test": data},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    result = lm_eval.simple_evaluate(backend, arguments, [task], batch_size=4, device="cpu")
    samples = sorted(result["samples"]["local"], key=lambda sample: sample["doc_id"])
    scores = [answer for sample in samples for answer in sample["filtered_resps"]]
    return scores, result["results"]["local"]["acc,none"]


def errors(scores, reference):
    gaps = [abs(own[0] - other[0]) for own, other in zip(scores, reference, strict=True)]
    return sum(gaps) / len(gaps), max(gaps)


def main(model):
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(model, {"served_name": "m", "dtype": "fp16"}) as server:
            address = {"base_url": f"{server.url}/v1/completions", "model": "m"}
            tokenizer = {"tokenizer": model, "tokenizer_backend": "huggingface"}
            served, accuracy = score(folder, "local-completions", **address, **tokenizer)
        reference, expected = score(folder, "hf", pretrained=model, dtype="float32")
        rounded, _ = score(folder, "hf", pretrained=model, dtype="float16")
    ours, theirs = errors(served, reference), errors(rounded, reference)
    print(f"{len(served)} log-likelihoods against transformers in fp32")
    print("stserve in fp16:      mean error {:.4f}, worst {:.4f}".format(*ours))
    print("transformers in fp16: mean error {:.4f}, worst {:.4f}".format(*theirs))
    print(f"accuracy {accuracy} and {expected}; {sum(s[1] for s in served)} answers are greedy")
    assert all(own <= 2 * other for own, other in zip(ours, theirs, strict=True))
    assert [greedy for _, greedy in served] == [greedy for _, greedy in reference]
    assert accuracy == expected


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
