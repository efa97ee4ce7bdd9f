#!/usr/bin/env bash
# Trains on Slurm, with vLLM servers on the last nodes and the trainer on the others:
#
#     sbatch launch/slurm.sh math-7b [key=value ...]
#
# Submit it from a folder that all nodes share, with the Python environment active. The nodes must be alike.
# Each server takes GPUS_PER_SERVER GPUs. SAMPLER_NODES=0 starts none, and leaves sampling to the recipe's backend.
# The job saves and requeues itself 15 minutes before its time limit, and when it is preempted.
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

warned=0 status=0
job_field() { SLURM_TIME_FORMAT=standard squeue --jobs="$SLURM_JOB_ID" --noheader --Format="$1" | tr -d ' '; }
fail() { echo "error: $1" >&2; exit 2; }
# shellcheck disable=SC2317
on_warning() {
    if ((SECONDS < 120)) && [[ $(job_field TimeLimit) =~ ^1?[0-9]:00$ ]]; then # it would requeue for ever
        echo "Ignoring a warning that came as the job began. Raise --time, or shorten --signal=B:USR1@SECONDS." >&2
    elif ((status == 0)); then
        warned=1
    fi
}
trap on_warning USR1
trap : TERM # on preemption, requeue and scancel, Slurm signals the trainers itself, and this script must outlast them

launch_config=${LAUNCH_CONFIG:-launch/multi-node.yaml}
sampler_nodes=${SAMPLER_NODES:-1}
# Steps get the GPUs that were asked for, as [type:]count. SLURM_GPUS_ON_NODE counts all that an exclusive node has.
gpus=${GPUS_PER_NODE:-${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-0}}}
gpus=${gpus##*:}
gpus_per_server=${GPUS_PER_SERVER:-1}
port=${FIRST_PORT:-$((20000 + SLURM_JOB_ID % 500 * 20))}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainer_nodes=$((${#nodes[@]} - sampler_nodes))
(($#)) || fail "Name a recipe: sbatch launch/slurm.sh RECIPE [key=value ...]"
((trainer_nodes > 0)) || fail "SAMPLER_NODES=$sampler_nodes leaves none of the ${#nodes[@]} nodes to train on."
((gpus > 0)) || fail "The job has no GPUs. Pass --gpus-per-node, or set GPUS_PER_NODE."
((0 < gpus_per_server && gpus_per_server <= gpus)) || fail "GPUS_PER_SERVER must be from 1 to $gpus."

LLM_RL_SAMPLER_KEY=$(python -c 'import secrets; print(secrets.token_hex(32))')
export LLM_RL_SAMPLER_KEY TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840 # how long the launcher lets the ranks save
step=(srun --nodes=1 --ntasks=1 --overlap --cpus-per-task="$SLURM_CPUS_ON_NODE")

# A server that dies is started again, and the trainer sends it the weights. Five short lives in a row end that.
# SIGUSR2 ends the workers that a killed server leaves in the step's process group, where they would hold the GPUs.
# SIGTERM kills the whole group: servers have nothing to save, and vLLM can hang while it shuts down.
# shellcheck disable=SC2016
serve='trap : USR2; trap "kill -KILL -- -$$; exit" TERM; for ((lives = 5; lives--; )); do
    SECONDS=0; CUDA_VISIBLE_DEVICES=$0 llm-rl sampler "$@" & wait $!
    ((SECONDS < 1800)) || lives=5; kill -USR2 -- -$$; sleep 5
done'
servers=()
server_steps=()
for node in "${nodes[@]:trainer_nodes}"; do
    for ((gpu = 0; gpu + gpus_per_server <= gpus; gpu += gpus_per_server)); do
        servers+=("$node:$((port + 1 + gpu))")
        "${step[@]}" --nodelist="$node" --job-name=sampler \
            bash -c "$serve" "$(seq -s, "$gpu" $((gpu + gpus_per_server - 1)))" "$@" \
            sampling.tensor_parallel="$gpus_per_server" --host "${SAMPLER_HOST:-0.0.0.0}" --port $((port + 1 + gpu)) &
        server_steps+=($!)
    done
done
if ((sampler_nodes)); then
    set -- "$@" sampling.backend=server sampling.servers="${servers[*]}"
fi

# A launcher gets one SIGTERM when its input ends, even if its step starts later than that. Signalling srun would kill
# the ranks, and scancel would also hit the processes that they need to finish a step.
# shellcheck disable=SC2016
train='{ read -r; kill $$; } <&0 &>/dev/null & exec accelerate launch "$@" </dev/null'
exec {lifeline}< <(trap '' TERM; exec sleep infinity)
holder=$!
stop_trainers() { [[ -z $holder ]] || kill -KILL "$holder" 2>/dev/null || true; holder=; }
trap stop_trainers EXIT

trainers=()
for ((rank = 0; rank < trainer_nodes; rank++)); do
    "${step[@]}" --nodelist="${nodes[rank]}" --job-name=trainer --input=all bash -c "$train" trainer \
        --config_file "$launch_config" --num_machines "$trainer_nodes" --num_processes $((trainer_nodes * gpus)) \
        --machine_rank "$rank" --main_process_ip "${nodes[0]}" --main_process_port "$port" \
        -m llm_rl train "$@" <&"$lifeline" &
    trainers+=($!)
done

while ((${#trainers[@]})); do
    if ((warned || status)); then stop_trainers; fi
    sleep 0.2 || true
    for rank in "${!trainers[@]}"; do
        if ! kill -0 "${trainers[rank]}" 2>/dev/null; then
            wait "${trainers[rank]}" || status=$((status ? status : $?))
            unset 'trainers[rank]'
        fi
    done
done
((${#server_steps[@]} == 0)) || kill "${server_steps[@]}" 2>/dev/null || true

# A job that ends within a preemption's GraceTime would count as failed. One that is no longer running was cancelled,
# and must stay so, or Slurm has requeued it already.
if ((status)) && [[ $warned == 1 || $(job_field PreemptTime) == [0-9]* ]] && [[ $(job_field State) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
