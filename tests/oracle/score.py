"""Has the server generate, and transformers in fp32 score what it generated.

Each row gives our mean log-probability error beside transformers' own in the same 16-bit type, and
fails above twice that. It fails too if our worst error, or the most by which a greedy token of ours
falls short of the reference's best, is above twice transformers' worst error.
"At once" is the most sequences that decoded together.

With --quantization, the reference has the weights that the server makes. Where a GPU also rounds
activations to FP8, the bound is 1.5 times the error of the same rounding in PyTorch.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e"))

import safetensors.torch
import torch
import transformers

import reference
from harness import TIMEOUT_S, Server
from tiers import DEVICE_TIERS, server_config

BLOCK_TOKENS = 64
LEAST_REQUESTS = 4  # a small batch is repeated, since a few tokens would give a noisy mean


@dataclass
class Row:
    tier: str
    dtype: str
    work: str
    requests: list
    replies: list


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="FOLDER")
    add("--device", choices=DEVICE_TIERS, default="cpu", help="for the server and the reference")
    add("--tiers", nargs="+", choices=DEVICE_TIERS["cuda"], help="default: all of the device's")
    add("--dtypes", nargs="+", choices=["bf16", "fp16"], help="default: the model's own")
    add("--batches", nargs="*", type=int, default=[1, 20, 100, 300], help="requests at once")
    add("--long", nargs="*", type=int, default=[2100, 3333], help="lengths of long prompts")
    add("--tokens", type=int, default=32, help="the fewest new tokens in a request")
    add("--pair", action="store_true", help="use a prefill and a decode worker")
    add("--random-layers", type=int, metavar="N", help="N random layers, of each kind in turn")
    add("--quantization", choices=["fp8"], help="have the server quantise the weights")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    options.tiers = options.tiers or DEVICE_TIERS[options.device]
    if not set(options.tiers) <= set(DEVICE_TIERS[options.device]):
        parser.error("--tiers needs --device cuda")
    return options


def text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    outer = {key: config[key] for key in ["dtype", "torch_dtype"] if key in config}
    return outer | config.get("text_config", config)


def random_values(skeleton, name, parameter, device):
    """Attention and the output are sharp enough for a mistake to show. They are no sharper, or
    rounding alone would change which keys are read, and hide it."""
    family, values = skeleton.config.model_type, torch.empty(parameter.shape, device=device)
    if "norm" in name or name.endswith(("scale", "scalar")):
        values.uniform_(0.5, 1.5)
        if family.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name:
            values -= 1  # these norms add 1 to their gains
        elif family.startswith("gemma4") and "q_norm" in name:
            values *= 2 / len(values) ** 0.5  # its attention has no scale of its own
        elif name.endswith("router.scale"):
            values *= len(values) ** 0.5
        return values
    if name.endswith("dt_bias"):
        return values.uniform_(-6, 0)  # so that heads remember from two tokens to hundreds
    if name.endswith(("bias", "sinks")):
        return values.normal_(0, 0.3)
    gain = 2 if any(part in name for part in ["q_proj", "embed", "lm_head"]) else 1
    return values.normal_(
        0, gain / parameter.shape[reference.input_axis(skeleton, parameter)] ** 0.5
    )


def make_random_model(shape, folder, options):
    config = text_config(shape)
    config["num_hidden_layers"] = options.random_layers
    config.pop("quantization_config", None)
    config["tie_word_embeddings"] = False  # or Gemma would be certain of the token that it has read
    if config.get("layer_types"):
        kinds = itertools.cycle(dict.fromkeys(config["layer_types"]))
        config["layer_types"] = list(itertools.islice(kinds, options.random_layers))
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copyfile(shape / "tokenizer.json", folder / "tokenizer.json")
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    torch.manual_seed(options.seed)
    tensors = {}
    scalars = [item for item in skeleton.named_buffers() if item[0].endswith("layer_scalar")]
    for name, parameter in [*skeleton.named_parameters(), *scalars]:
        values = random_values(skeleton, name, parameter, options.device)
        tensors[name] = values.to(reference.DTYPES[own_dtype(config)]).cpu()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def own_dtype(config):
    return "fp16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bf16"


def plan(vocabulary, options):
    """Yields each row's name, batch size and requests. Every other request is greedy; the rest are
    sampled, which keeps them out of loops. They end at different times, so the batch shrinks."""
    generator = random.Random(options.seed)

    def requests(lengths):
        return [
            {
                "prompt": [generator.randrange(vocabulary) for _ in range(length)],
                "max_tokens": options.tokens + generator.randrange(options.tokens // 2 + 1),
                "temperature": index % 2,
                "seed": index,
                "ignore_eos": True,
                "logprobs": 0,
            }
            for index, length in enumerate(lengths)
        ]

    for batch in options.batches:
        count = batch * -(-LEAST_REQUESTS // batch)
        # Most are short, so that the last is read before the first has ended.
        lengths = [generator.randint(1, 20 if index % 8 else 300) for index in range(count)]
        yield f"batch of {batch}", batch, requests(lengths)
    if options.long:
        yield "long, alone", 1, requests(options.long)
        yield "long, mixed", len(options.long) + 2, requests([5, *options.long, 700])


def generate_together(server, requests):
    """Holds back each body's last byte until all are on their way, so that they arrive at once."""
    connections = []
    for request in requests:
        body = json.dumps(request).encode()
        connection = http.client.HTTPConnection(server.host, server.port, timeout=5 * TIMEOUT_S)
        connection.request("POST", "/generate", body[:-1], {"Content-Length": str(len(body))})
        connections.append(connection)
    for connection in connections:
        connection.send(b"}")
    replies = []
    for connection in connections:
        with connection.getresponse() as response:
            replies.append(json.load(response))
            assert response.status == 200, replies[-1]
        connection.close()
    return replies


def blocks_of_a_state(config):
    """About how many KV blocks are as large as a sequence's recurrent state."""
    kinds = config.get("layer_types") or []
    if "linear_attention" not in kinds:
        return 0
    state = config["linear_num_value_heads"] * config["linear_key_head_dim"] ** 2
    block = BLOCK_TOKENS * config["num_key_value_heads"] * config["head_dim"]
    return kinds.count("linear_attention") * state // (kinds.count("full_attention") * block) + 4


def generate(folder, tier, dtype, works, options):
    states = 2 * blocks_of_a_state(text_config(folder))

    def blocks(request):
        return (len(request["prompt"]) + request["max_tokens"]) // BLOCK_TOKENS + 2 + states

    pool = max(sum(map(blocks, requests)) for _, _, requests in works)
    config = server_config(tier, ["prefill", "decode"] if options.pair else ["both"], pool)
    config |= {"dtype": dtype, "slo": False, "batch": {"sequences": max(w[1] for w in works)}}
    config["quantization"] = options.quantization or "none"
    if tier == "cpu":  # its default leaves no room to read prompts beside a large batch
        config["batch"]["rows"] = 2048
    with Server(folder, config) as server:
        assert {worker["backend"] for worker in server.status()["workers"]} == {tier}
        for work, batch, requests in works:
            groups = [requests[start : start + batch] for start in range(0, len(requests), batch)]
            replies = [reply for group in groups for reply in generate_together(server, group)]
            yield Row(tier, dtype, work, requests, replies)


def most_at_once(replies):
    edges = [(r["timestamps"][end], step) for r in replies for end, step in [(0, 1), (-1, -1)]]
    return max(itertools.accumulate(step for _, step in sorted(edges)))


def judge(row, exact, rounded, options):
    pairs = list(zip(row.requests, row.replies, strict=True))
    sequences = [(request["prompt"], reply["token_ids"]) for request, reply in pairs]
    truth = reference.score(exact, sequences)
    fp8_activations = options.quantization and row.tier == "cuda-sm90"
    times = 1.5 if fp8_activations else 2
    with reference.fp8_activations(rounded) if fp8_activations else contextlib.nullcontext():
        theirs = (reference.score(rounded, sequences).logprobs - truth.logprobs).abs()
    ours = (torch.tensor([p for r in row.replies for p in r["logprobs"]]) - truth.logprobs).abs()
    greedy = torch.tensor([q["temperature"] == 0 for q, r in pairs for _ in r["token_ids"]])
    shortfall = (truth.best - truth.logprobs)[greedy].max()
    together = most_at_once(row.replies)
    accurate = bool(
        ours.mean() <= times * theirs.mean() and max(shortfall, ours.max()) <= times * theirs.max()
    )
    print(
        f"{row.tier:10}{row.dtype:6}{row.work:14}{together:8}{len(ours):7}"
        f"{ours.mean():10.5f}{theirs.mean():9.5f}{ours.max():11.4f}{theirs.max():8.4f}"
        f"{shortfall:11.4f}  {'ok' if accurate else 'FAILED'}",
        flush=True,
    )
    return accurate


def score_model(folder, options):
    config = text_config(folder)
    exact, verdicts = reference.load(folder, "fp32", options.device, options.quantization), []
    works = list(plan(exact.config.get_text_config().vocab_size, options))
    print("tier      type  work           at once tokens mean ours   theirs worst ours  theirs"
          "  shortfall")  # fmt: skip
    for dtype in options.dtypes or [own_dtype(config)]:
        rounded = reference.load(folder, dtype, options.device, options.quantization)
        for tier in options.tiers:
            rows = list(generate(folder, tier, dtype, works, options))
            verdicts += [judge(row, exact, rounded, options) for row in rows]
    return all(verdicts)


def main():
    options = parse_arguments()
    verdicts = []
    for model in options.models:
        layers = f", {options.random_layers} random layers" if options.random_layers else ""
        print(f"\n{model.resolve().name}{layers}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = make_random_model(model, Path(scratch), options) if layers else model.resolve()
            verdicts.append(score_model(folder, options))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
