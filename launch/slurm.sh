#!/usr/bin/env bash
# Trains on Slurm, with vLLM servers on the last nodes and the trainer on the others:
#
#     sbatch launch/slurm.sh math-7b [key=value ...]
#
# Submit it from a folder that all nodes share, with the Python environment active.
# SAMPLER_NODES=0 samples inside the training processes. Each server takes GPUS_PER_SERVER GPUs.
#SBATCH --job-name=llm-rl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@900
#SBATCH --open-mode=append
set -euo pipefail

launch_config=${LAUNCH_CONFIG:-launch/multi-node.yaml}
sampler_nodes=${SAMPLER_NODES:-1}
gpus=${GPUS_PER_NODE:-$SLURM_GPUS_ON_NODE}
gpus_per_server=${GPUS_PER_SERVER:-1}
port=${FIRST_PORT:-$((20000 + SLURM_JOB_ID % 500 * 20))}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainer_nodes=$((${#nodes[@]} - sampler_nodes))
if ((trainer_nodes < 1)); then
    echo "error: SAMPLER_NODES=$sampler_nodes leaves none of the ${#nodes[@]} nodes to train on." >&2
    exit 2
fi

LLM_RL_SAMPLER_KEY=$(python -c 'import secrets; print(secrets.token_hex(32))')
export LLM_RL_SAMPLER_KEY TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840 # how long the launcher lets the ranks save
step=(srun --nodes=1 --ntasks=1 --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE")

# A server that dies is started again, and the trainer sends it the weights.
serve='for attempt in 1 2 3 4 5; do CUDA_VISIBLE_DEVICES=$0 llm-rl sampler "$@"; sleep 5; done'
servers=()
server_steps=()
for node in "${nodes[@]:trainer_nodes}"; do
    for ((gpu = 0; gpu + gpus_per_server <= gpus; gpu += gpus_per_server)); do
        servers+=("$node:$((port + 1 + gpu))")
        "${step[@]}" --nodelist="$node" bash -c "$serve" "$(seq -s, "$gpu" $((gpu + gpus_per_server - 1)))" \
            "$@" sampling.tensor_parallel="$gpus_per_server" --host "${SAMPLER_HOST:-0.0.0.0}" --port $((port + 1 + gpu)) &
        server_steps+=($!)
    done
done
if ((sampler_nodes)); then
    set -- "$@" sampling.backend=server sampling.servers="${servers[*]}"
fi

trainers=()
for ((rank = 0; rank < trainer_nodes; rank++)); do
    "${step[@]}" --nodelist="${nodes[rank]}" --job-name=trainer accelerate launch --config_file "$launch_config" \
        --num_machines "$trainer_nodes" --num_processes $((trainer_nodes * gpus)) --machine_rank "$rank" \
        --main_process_ip "${nodes[0]}" --main_process_port "$port" -m llm_rl train "$@" &
    trainers+=($!)
done

# srun would answer SIGTERM by killing its tasks, so the signal goes to them through Slurm.
warned=0
save_and_stop() {
    warned=1
    squeue --steps --jobs="$SLURM_JOB_ID" --noheader --format='%i %j' |
        while read -r id name; do [[ $name != trainer ]] || scancel --signal=TERM "$id" || true; done
}
trap save_and_stop USR1
# On preemption and on scancel, Slurm signals every process itself. It requeues the job only for the former.
trap : TERM

status=0
for trainer in "${trainers[@]}"; do
    while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done
    wait "$trainer" || status=$?
done
((${#server_steps[@]} == 0)) || kill "${server_steps[@]}" 2>/dev/null || true
if ((warned && status)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
