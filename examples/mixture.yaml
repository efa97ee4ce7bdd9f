# Two sources in one run, each with its own rewards. From the repository's root: llm-rl train examples/mixture.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    - {name: arithmetic, weight: 3, rewards: [math]} # three of every four prompts
    - {name: examples/words.jsonl, weight: 1, rewards: [uses_the_word]}
  eval: {name: arithmetic, rewards: [math]}
rewards:
  - {type: math}
  - {type: python, function: "examples/own_reward.py:uses_the_word"}
sampling:
  prompts_per_step: 12
  max_new_tokens: 32
algorithm:
  kl: {coef: 0} # no KL penalty, so flat groups are skipped and a step is quicker
optimizer:
  lr: 2e-5
evaluation:
  limit: 64
run:
  steps: 5
