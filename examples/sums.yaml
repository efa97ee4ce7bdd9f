# The tutorial's recipe: a 135M chat model learns to answer the questions in a CSV file, on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/sums.csv
  holdout: 0.4 # the share of rows that is kept out of training, to score the model on
sampling:
  prompts_per_step: 12
  max_new_tokens: 32
algorithm:
  kl: {coef: 0} # no KL penalty, so flat groups are skipped and a step is quicker
optimizer:
  lr: 2e-5
run:
  steps: 3
