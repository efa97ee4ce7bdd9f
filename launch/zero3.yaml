# DeepSpeed ZeRO-3 on one machine: the policy and the reference are sharded too. Pass --num_processes to match its GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none
  offload_param_device: none
num_machines: 1
num_processes: 2
machine_rank: 0
