# yaml-language-server: $schema=recipe.schema.json
# Grade-school math with the clipped surrogate, for one GPU. Install the vllm extra.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
data:
  train: {name: openai/gsm8k, config: main, split: train}
  eval: {name: openai/gsm8k, config: main, split: test}
  system_prompt: 'Solve the problem step by step, then give the final answer as \boxed{...}.'
  passes: 2
rewards: [{type: math}]
sampling: {prompts_per_step: 64, group_size: 8, max_new_tokens: 512}
algorithm: {loss: {type: clip, epsilon: 0.2, epsilon_high: 0.28}, kl: {coef: 0.01}, minibatches: 4}
optimizer: {lr: 1e-6, warmup_steps: 10}
run: {save_every: 50, eval_every: 25}
