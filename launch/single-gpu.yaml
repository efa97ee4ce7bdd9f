# One GPU, or one CPU process, on plain torch. `llm-rl train` alone does the same.
# MULTI_GPU makes accelerate use torchrun, which gives a stopped run 30 s to save and not 5.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 1
machine_rank: 0
