# DeepSpeed ZeRO-2 on one machine. Pass --num_processes to match its GPUs; without GPUs the ranks run on the CPU.
# Precision, clipping and batch sizes come from the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none
  offload_param_device: none
num_machines: 1
num_processes: 2
machine_rank: 0
