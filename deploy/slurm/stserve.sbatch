#!/bin/bash
# Usage: sbatch [OPTION]... stserve.sbatch CONFIG PREFILL_TASKS [WORKER_FLAG]...
#
#     sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 stserve.sbatch config.json 4
#
# The front runs on the job's first node, and each task is a worker: first the prefill workers, then
# the decode workers. A node's tasks divide its GPUs, or run on the CPU if the job has none. Submit
# from a folder that all nodes share.
#
# STSERVE       the program, if it is not on the PATH
# CLUSTER_HOST  the front's address for workers, if not the first node's NodeAddr
# CLUSTER_PORT  its port for workers, if not one made from the job's id
#
#SBATCH --job-name=stserve
#SBATCH --output=stserve-%j.log
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=4
# Requests get time to finish before the time limit. Keep this above shutdown_timeout_s.
#SBATCH --signal=B:TERM@60
# Losing a node of workers does not end the job.
#SBATCH --no-kill
set -euo pipefail

refuse() {
    echo "stserve.sbatch: $1" >&2
    exit 2
}

# Runs in each task, and takes the number of prefill tasks, the program and its flags.
# shellcheck disable=SC2317 # srun calls it
run_worker() {
    local prefill_tasks=$1 stserve=$2 role=decode devices=(--device cpu)
    shift 2
    ((SLURM_PROCID >= prefill_tasks)) || role=prefill
    local count=$((${SLURM_GPUS_ON_NODE:-0} / SLURM_NTASKS_PER_NODE))
    if ((count)); then
        local first=$((SLURM_LOCALID * count))
        devices=(--device cuda --devices "$(seq --separator , "$first" $((first + count - 1)))")
    fi
    exec "$stserve" worker --role "$role" --name "$role" --hosts 1 --host-rank "$SLURM_PROCID" \
        "${devices[@]}" "$@"
}

[[ ${SLURM_JOB_ID-} ]] || refuse "submit this script with sbatch"
(($# >= 2)) || refuse "give it a config file and the number of prefill tasks"
config=$1
[[ $2 =~ ^[0-9]{1,6}$ ]] || refuse "the number of prefill tasks is \"$2\"; use a whole number"
prefill_tasks=$((10#$2))
shift 2
tasks=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))}
((prefill_tasks > 0 && prefill_tasks < tasks)) ||
    refuse "$prefill_tasks prefill tasks of $tasks leave a pool empty"
# --gpus may differ by node, and --gpus-per-task hides the other cards, and so NVLink, from NCCL.
[[ -z ${SLURM_GPUS_PER_TASK-}${SLURM_GPUS-} ]] || refuse "ask for GPUs with --gpus-per-node"
((${SLURM_GPUS_ON_NODE:-0} % SLURM_NTASKS_PER_NODE == 0)) ||
    refuse "$SLURM_NTASKS_PER_NODE tasks cannot divide a node's $SLURM_GPUS_ON_NODE GPUs evenly"
stserve=$(command -v "${STSERVE:-stserve}") ||
    refuse "${STSERVE:-stserve} was not found; put stserve on the PATH, or set STSERVE"

host=${CLUSTER_HOST:-$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')}
address=$(getent ahostsv4 "$host" | awk 'NR == 1 { print $1 }') ||
    refuse "$host has no IPv4 address; set CLUSTER_HOST"
[[ $SLURM_JOB_NUM_NODES == 1 || $address != 127.* ]] ||
    refuse "$host is $address here, which other nodes cannot reach; set CLUSTER_HOST"
cluster=$address:${CLUSTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

secret=$(mktemp "$PWD/stserve-$SLURM_JOB_ID.secret.XXXXXX")
trap 'rm -f "$secret"' EXIT
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$secret"

front=("$stserve" --config "$config" --set 'workers=[]' --set "cluster.listen=$cluster"
    --set "cluster.secret_file=$secret")
"${front[@]}" --check >/dev/null
echo "The front is on $SLURMD_NODENAME."
((${SLURM_GPUS_ON_NODE:-0})) ||
    echo "Slurm counts no GPUs in this job, so workers default to the CPU; see --gpus-per-node."
"${front[@]}" &
front_pid=$!

srun --label --no-kill --kill-on-bad-exit=0 --wait=0 --distribution=block \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c "$(declare -f run_worker); run_worker \"\$@\"" worker "$prefill_tasks" "$stserve" \
    --join "$cluster" --config "$config" --secret-file "$secret" "$@" &

# The job lasts until the front ends, every worker has ended, or a signal comes. Then the front
# drains, and when this script exits Slurm stops the workers.
signalled=false status=0
trap 'signalled=true' TERM INT
wait -n || status=$?
! $signalled || status=0
if kill -TERM "$front_pid" 2>/dev/null; then
    wait "$front_pid" || status=$?
fi
exit "$status"
