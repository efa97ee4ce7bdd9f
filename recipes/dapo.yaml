# yaml-language-server: $schema=recipe.schema.json
# DAPO on competition math, for eight GPUs: a wider upper clip, no KL penalty, dynamic sampling, a mean over tokens,
# and a soft penalty on the last fifth of the length budget.
model: {name: Qwen/Qwen2.5-7B-Instruct}
data:
  train: {name: open-r1/DAPO-Math-17k-Processed, config: en, split: train, answer_column: solution}
  eval: {name: HuggingFaceH4/MATH-500, split: test}
  system_prompt: 'Solve the problem step by step, then give the final answer as \boxed{...}.'
rewards: [{type: math}, {type: length}]
sampling: {prompts_per_step: 128, group_size: 16, max_new_tokens: 8192, drop_flat: math, max_refills: 4}
algorithm: {loss: {type: clip, epsilon: 0.2, epsilon_high: 0.28}, kl: {coef: 0}, aggregation: token, minibatches: 4}
optimizer: {lr: 1e-6, warmup_steps: 10}
run: {steps: 300, save_every: 25, eval_every: 25}
