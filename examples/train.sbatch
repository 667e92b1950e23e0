#!/bin/bash
# Trains on every node but the last, which serves the model to the actors and the sampler with vLLM.
#
# Usage: sbatch examples/train.sbatch RECIPE [OPTION]...
#
# Submit it from a directory that every node shares, with SpeedRun's virtual environment activated. Submit it again to
# resume. docs/guides/clusters.md lists the requirements.
#SBATCH --job-name=speedrun
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainer_count=$((${#nodes[@]} - 1))
server_node=${nodes[-1]}
trainer_nodes=$(IFS=,; echo "${nodes[*]:0:trainer_count}")

# Each job has its own ports, so that two jobs can share a node.
master_port=$((20000 + SLURM_JOB_ID % 5000))
server_port=$((master_port + 5000))
VLLM_API_KEY=$(python -c 'import secrets; print(secrets.token_hex(32))')
export VLLM_API_KEY

# The server takes the recipe and its overrides, but not the other options of `train`.
server_arguments=("$1")
for ((index = 2; index <= $#; index++)); do
    next_index=$((index + 1))
    case ${!index} in
        --set=* | --model=* | --log=*) server_arguments+=("${!index}") ;;
        --set | --model | --log) server_arguments+=("${!index}" "${!next_index}") ;;
    esac
done

srun --nodes=1 --ntasks=1 --nodelist="$server_node" \
    python -m speedrun serve-model "${server_arguments[@]}" --host 0.0.0.0 --port "$server_port" &
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

# Each node expands SLURM_PROCID, which is 0 on the first of `trainer_nodes`.
srun --nodes="$trainer_count" --ntasks="$trainer_count" --nodelist="$trainer_nodes" --kill-on-bad-exit=1 \
    bash -c 'exec torchrun --node-rank "$SLURM_PROCID" "$@"' torchrun \
    --nnodes "$trainer_count" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --master-addr "${nodes[0]}" --master-port "$master_port" \
    -m speedrun train "$@" --set "vllm_server=http://$server_node:$server_port" &
trainer_pid=$!

# A server that stops ends the job at once. The trainers would wait for it until their timeout.
status=0
wait -n || status=$?
if kill -0 "$trainer_pid" 2>/dev/null; then
    echo "the model server on $server_node has stopped with status $status" >&2
    exit $((status ? status : 1))
fi
exit "$status"
