"""`stctl plan` on a made-up device whose answers can be worked out, and on a measured one."""

import json
import os
import signal
import subprocess

import pytest

import shape
from harness import STSERVE, Server, run_stctl, run_stserve, wait_until
from joining import cluster_address, write_secret
from tiny_model import CONFIGS

STEP_MS, ROW_MS = 5, 0.02
SMALL = "--prompt-tokens 1000 --output-tokens 6 --requests 200"


def step(rows, pairs):
    work = {"rows": rows, "outputs": 1, "decode_tokens": 0, "prefill_pairs": pairs}
    return {**work, "ms": STEP_MS + ROW_MS * rows}


PROFILE = {
    "profile_version": 1,
    "device": "Imagined",
    "backend": "cuda",
    "dtype": "bf16",
    "model": {"layers": 32, "hidden": 4096, "intermediate": 14336, "heads": 32, "kv_heads": 8}
    | {"head_dim": 128, "vocabulary": 128256, "mlp_matrices": 3},
    "memory": {"total_bytes": 20 * 2**30, "workspace_bytes": 0, "link_bytes": 0, "pool_tokens": 1},
    "batch": {"rows": 2048, "sequences": 128, "tile_rows": 128},
    "steps": [step(rows, pairs) for rows in (1, 2048) for pairs in (0, 1)],
}


@pytest.fixture
def plan(tmp_path):
    def run(flags, profile=PROFILE, **config):
        (tmp_path / "config.json").write_text(json.dumps(shape.CONFIG | config))
        (tmp_path / "profile.json").write_text(json.dumps(profile))
        known = ["--model", str(tmp_path), "--profile", str(tmp_path / "profile.json")]
        return run_stctl("plan", *known, "--ttft-ms", "100", "--tpot-ms", "12", *flags.split())

    return run


def layouts(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["layouts"]


def checked(path):
    path.with_name("cluster.secret").write_text("a made-up secret, for a plan of several nodes")
    result = run_stserve("--config", str(path), "--check")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_lone_request_takes_its_steps_and_its_migration(plan):
    flags = f"{SMALL} --gpus 2 --rate 0.01 --layout both:1 --layout prefill:1,decode:1 --json"
    together, apart = layouts(plan(f"{flags} --link-gbs 1"))
    assert together["ttft_p90_ms"] == pytest.approx(STEP_MS + 1000 * ROW_MS, abs=0.5)
    assert together["tpot_p90_ms"] == pytest.approx(STEP_MS + ROW_MS, abs=0.01)
    migration_ms = 16 * 8 * 2**20 / 1e6  # 16 blocks of 8 MiB, spread over five gaps
    assert apart["tpot_p90_ms"] == pytest.approx(STEP_MS + migration_ms / 5, abs=0.3)
    assert (together["attainment"], apart["attainment"]) == (1, 0)
    alone = layouts(plan(f"{SMALL} --gpus 1 --rate 0.01 --layout both:1 --json"))[0]
    assert alone["pools"][0]["blocks"] == (18 * 2**30 - 2 * 8_030_261_248) // 2**23


def test_shared_prefixes_are_not_computed_again(plan, tmp_path):
    def ttft_ms(first_id):
        rows = (
            {"input_length": 1000, "output_length": 2, "hash_ids": [first_id(i), 100 + i]}
            for i in range(50)
        )
        (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
        flags = f"--trace {tmp_path}/trace --requests 50 --gpus 1 --layout both:1 --rate 0.1 --json"
        return layouts(plan(flags))[0]["ttft_p90_ms"]

    assert ttft_ms(lambda i: i) - ttft_ms(lambda _: 0) == pytest.approx(512 * ROW_MS, abs=0.1)


def test_the_table_is_ranked_and_its_winner_is_written_as_a_config(plan, tmp_path):
    rows = layouts(plan(f"{SMALL} --gpus 4 --json --output {tmp_path}/out.json"))
    rates = [row["goodput_per_s"] for row in rows]
    assert rates == sorted(rates, reverse=True)
    assert 0 < rates[0] < 4 / (1000 * ROW_MS / 1e3)
    assert {row["colocated"] for row in rows} == {True, False}
    assert "both:4" in [row["layout"] for row in rows]
    assert all(row["attainment"] >= 0.9 and row["gpus"] <= 4 for row in rows)
    config = checked(tmp_path / "out.json")
    keys = ("role", "tensor_parallel", "pipeline_parallel")
    expected = [
        [pool[k] for k in keys] for pool in rows[0]["pools"] for _ in range(pool["workers"])
    ]
    assert [[worker[k] for k in keys] for worker in config["workers"]] == expected
    devices = [device for worker in config["workers"] for device in worker["devices"]]
    assert len(set(devices)) == len(devices) == rows[0]["gpus"]
    assert config["slo"] == {"ttft_ms": 100, "tpot_ms": 12}


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("--link-gbs 0.1", "Colocating wins"),
        ("--tpot-ms 5.5 --output-tokens 40", "Disaggregating wins"),
    ],
)
def test_it_says_who_wins_and_what_it_assumed(plan, flags, verdict):
    text = plan(f"{SMALL} --gpus 2 --layout both:2 --layout prefill:1,decode:1 {flags}").stdout
    assert all(words in text for words in (verdict, "SIMULATED", "ASSUMED")), text


def test_a_layouts_goodput_does_not_depend_on_how_it_is_asked_for(plan):
    def goodputs(flags):
        rows = layouts(plan(f"{SMALL} --gpus 4 --json {flags}"))
        return {row["layout"]: row["goodput_per_s"] for row in rows}

    searched = goodputs("")
    assert goodputs(" ".join(f"--layout {layout}" for layout in searched)) == searched
    assert goodputs("--layout both:4 --gpus 8") == pytest.approx({"both:4": searched["both:4"]})


def test_auto_is_the_servers_default_and_says_where_it_settles(plan, tmp_path):
    def auto(flags, gib=80):
        profile = PROFILE | {"memory": PROFILE["memory"] | {"total_bytes": gib * 2**30}}
        flags += f" --gpus 4 --layout auto --json --output {tmp_path}/out.json"
        return layouts(plan(flags, profile))[0]

    prompts = auto(f"{SMALL} --tpot-ms 5.5 --rate 90 --requests 1500")
    answers = auto("--prompt-tokens 10 --output-tokens 100 --rate 200 --requests 3000")
    assert [pool["workers"] for pool in prompts["pools"]] == [2, 2]
    assert prompts["settled_layout"] == "prefill:3,decode:1"
    assert (answers["settled_layout"], answers["colocated"]) == ("both:4", True)
    assert checked(tmp_path / "out.json")["rebalancer"]["enabled"]
    wide = auto(f"{SMALL} --rate 1", gib=20)
    assert [pool["tensor_parallel"] for pool in wide["pools"]] == [2, 2]


def test_a_pool_leaves_what_a_rank_sets_aside_for_nccl_and_its_links(plan):
    def pool_mib(gpus):
        profile = PROFILE | {"memory": PROFILE["memory"] | {"link_bytes": 128 * 2**20}}
        flags = f"{SMALL} --gpus {gpus} --layout both:{gpus} --rate 1 --json"
        return layouts(plan(flags, profile))[0]["pools"][0]["blocks"] * 8

    nccl, staging, first_link, link = 512, 64, 256, 128
    assert pool_mib(1) - pool_mib(3) == nccl + staging + first_link + 2 * link


def test_a_model_that_fills_a_gpu_is_divided_within_nodes(plan, tmp_path):
    flags = f"{SMALL} --tpot-ms 30 --gpus 4 --json --output {tmp_path}/out.json --gpus-per-node"
    rows = layouts(plan(f"{flags} 2", num_hidden_layers=64))
    write_secret(tmp_path)
    pools = [pool for row in rows for pool in row["pools"]]
    assert {pool["tensor_parallel"] * pool["pipeline_parallel"] for pool in pools} == {2}
    assert [w["devices"] for w in checked(tmp_path / "out.json")["workers"]] == [
        ["cuda:0", "cuda:1"]
    ]
    assert (tmp_path / "out.json").read_text().count("stserve worker --join") == 1
    assert "leaves no KV cache" in plan(f"{flags} 1", num_hidden_layers=64).stderr


def test_other_nodes_get_one_command_for_each_run_of_like_nodes(plan, tmp_path):
    flags = (
        f"{SMALL} --requests 5 --gpus 20 --gpus-per-node 4 --rate 1 --output {tmp_path}/out.json"
    )
    text = plan(f"{flags} --layout prefill:7:tp2,decode:5").stdout
    join = 'do stserve worker --join "$FRONT" --config "$CONFIG" --role'
    prefill = f"{join} prefill --devices $d --tensor-parallel 2 --pipeline-parallel 1 & done"
    decode = f"{join} decode --devices $d & done"
    assert text[text.index("On nodes") :].splitlines() == [
        "On nodes 1 to 2:",
        f"  for d in 0,1 2,3; {prefill}",
        "On node 3:",
        f"  for d in 0,1; {prefill}",
        f"  for d in 2 3; {decode}",
        "On node 4:",
        f"  for d in 0 1 2; {decode}",
    ]


def test_objectives_that_nothing_meets_write_no_config(plan, tmp_path):
    result = plan(f"{SMALL} --gpus 1 --ttft-ms 20 --output {tmp_path}/out.json")
    assert (result.returncode, (tmp_path / "out.json").exists()) == (1, False)
    assert "raise --ttft-ms" in result.stderr


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        ("", {}, "needs --gpus"),
        ("--gpus 2 --rate 3", {}, "--layout"),
        ("--gpus 2 --layout both:3", {}, "do not fit"),
        ("--gpus 3 --layout both:1:tp3", {}, "8 KV heads"),
        ("--gpus 2 --layout prefill:2", {}, "go together"),
        ("--gpus 16 --layout auto", {}, "its own machine"),
        ("--gpus 2 --layout both:1,", {}, "write a layout as"),
        ("--gpus 2", {"profile_version": 3}, "reads versions 1 to 2"),
        ("--gpus 2", {"backend": "CPU"}, "use cpu, cuda"),
        ("--gpus 2", {"steps": [step(1, 0)]}, "some with prefill"),
        ("--gpus 2", {"steps": [step(0, 0)]}, "steps[0]: rows must be"),
        ("--gpus 2", {"batch": None}, "batch: rows must be"),
    ],
)
def test_a_bad_question_is_refused(plan, flags, change, message):
    result = plan(flags, PROFILE | change)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_model_with_experts_or_quantised_weights_needs_a_profile_of_its_kind(plan):
    flags = f"{SMALL} --gpus 1 --layout both:1 --rate 1 --json"
    experts = {"model_type": "mixtral", "architectures": None, "intermediate_size": 512}
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    of_experts = {"intermediate": 1024, "experts": 8, "experts_per_token": 2, "layers": 64}
    for config, fields, words in [
        (experts, of_experts, "cannot be scaled to or from layers of experts"),
        (fp8, {"quantized_bits": 8}, "-bit weights, and the model has"),
    ]:
        own = PROFILE | {"profile_version": 2, "model": PROFILE["model"] | fields}
        for refused in [plan(flags, **config), plan(flags, own)]:
            assert (refused.returncode, words in refused.stderr) == (2, True), refused.stderr
        assert layouts(plan(flags, own, **config))[0]["attainment"] > 0


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_a_hybrid_needs_a_profile_of_its_own_layers(plan, family):
    flags = f"{SMALL} --gpus 1 --layout both:1 --rate 1 --json"
    config = CONFIGS[family] | {"model_type": family, "rope_scaling": None}
    refused = plan(flags, **config)
    assert (refused.returncode, "a hybrid's layers" in refused.stderr) == (2, True), refused.stderr
    keys = {"hidden": "hidden_size", "intermediate": "intermediate_size", "head_dim": "head_dim"}
    keys |= {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads"}
    whole = shape.CONFIG | config
    own = {field: whole[key] for field, key in keys.items()} | {"vocabulary": whole["vocab_size"]}
    assert layouts(plan(flags, PROFILE | {"model": PROFILE["model"] | own}, **config))


def test_the_server_profiles_itself_and_serves_the_plan_made_from_that(tiny_model, tmp_path):
    bounds = ("--set", "batch.rows=16", "--set", "batch.sequences=4", "--device", "cpu")
    bounds += ("--set", "cpu.threads=1")
    written = run_stserve("--model", str(tiny_model), "--profile", *bounds)
    assert written.returncode == 0, written.stderr
    steps = json.loads(written.stdout)["steps"]
    assert {step["rows"] for step in steps if step["prefill_pairs"]} == {2, 4, 8, 16}
    assert {step["rows"] for step in steps if not step["prefill_pairs"]} == {1, 2, 3, 4}
    (tmp_path / "profile.json").write_text(written.stdout)
    flags = f"--model {tiny_model} --profile {tmp_path}/profile.json --gpus 2 --requests 20 "
    flags += "--prompt-tokens 20 --output-tokens 4 --ttft-ms 60000 --tpot-ms 60000 "
    flags += f"--layout prefill:1,decode:1 --output {tmp_path}/out.json"
    assert run_stctl("plan", *flags.split()).returncode == 0
    assert checked(tmp_path / "out.json")["cpu"]["threads"] == 1
    with Server(tiny_model, config=json.loads((tmp_path / "out.json").read_text())) as server:
        assert served_by(server)["decode"] == "w1"


def served_by(server):
    return server.generate([1, 2], max_tokens=3, ignore_eos=True)["workers"]


def test_a_plan_for_two_nodes_is_served_by_the_commands_that_it_prints(tiny_model, tmp_path):
    cpu = {"backend": "cpu", "cpu_threads": 1, "batch": {"rows": 8, "sequences": 4, "tile_rows": 8}}
    cpu["memory"] = PROFILE["memory"] | {"pool_tokens": 512}
    (tmp_path / "profile.json").write_text(json.dumps(PROFILE | cpu))
    path = tmp_path / "out.json"
    flags = f"--model {tiny_model} --profile {tmp_path}/profile.json --gpus 2 --gpus-per-node 1 "
    flags += "--prompt-tokens 20 --output-tokens 4 --ttft-ms 60000 --tpot-ms 60000 --requests 2 "
    flags += f"--layout prefill:1,decode:1 --rate 1 --output {path}"
    loop = run_stctl("plan", *flags.split()).stdout.split("On node 1:\n")[1]
    config = json.loads(path.read_text().split("*/")[1])
    config["cluster"] = {"listen": "127.0.0.1:0", "secret_file": str(write_secret(tmp_path))}
    with Server(tiny_model, config) as server:
        env = os.environ | {"FRONT": cluster_address(server), "CONFIG": str(path)}
        env["PATH"] = f"{os.path.dirname(STSERVE)}:{env['PATH']}"
        with subprocess.Popen(
            ["sh", "-c", loop + "echo $!; wait"], env=env, stdout=subprocess.PIPE
        ) as node:
            pid = int(node.stdout.readline())
            try:
                wait_until(lambda: served_by(server) == {"prefill": "w0", "decode": "w1"})
            finally:
                os.kill(pid, signal.SIGTERM)


def test_the_h100_profile_is_built_in(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(shape.CONFIG))
    flags = f"--model {tmp_path} {SMALL} --gpus 1 --layout both:1 --rate 0.01 --json"
    result = run_stctl("plan", *flags.split(), "--ttft-ms", "500", "--tpot-ms", "25")
    assert 4.85 < layouts(result)[0]["tpot_p90_ms"] < 7  # reading the weights takes 4.85 ms
    assert "H100" in json.loads(result.stdout)["device"]
