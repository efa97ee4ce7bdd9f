# yaml-language-server: $schema=recipe.schema.json
# A 7B model on two nodes of eight 80 GB GPUs, one training while the other samples ahead:
#     sbatch launch/slurm.sh math-7b
model: {name: Qwen/Qwen2.5-7B-Instruct}
data:
  train: {name: open-r1/DAPO-Math-17k-Processed, config: en, split: train, answer_column: solution}
  eval: {name: HuggingFaceH4/MATH-500, split: test}
  system_prompt: 'Solve the problem step by step, then give the final answer as \boxed{...}.'
  passes: 3
rewards: [{type: math}]
sampling: {backend: server, prompts_per_step: 128, group_size: 8, max_new_tokens: 4096, max_staleness: 2}
algorithm: {loss: {type: spo}, kl: {coef: 0.001}, minibatches: 4}
optimizer: {lr: 1e-6, warmup_steps: 10}
run: {save_every: 25, eval_every: 25, patience_seconds: 900}
