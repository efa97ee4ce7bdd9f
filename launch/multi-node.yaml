# ZeRO-3 on two machines of 8 GPUs. Run the same command on each, with its own --machine_rank and with
# --main_process_ip set to the first machine's address. num_processes counts the ranks of all machines.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  offload_optimizer_device: none
  offload_param_device: none
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
