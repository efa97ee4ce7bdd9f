# yaml-language-server: $schema=recipe.schema.json
# A 135M chat model learns generated sums such as "47 - 19". Install the reasoning-gym extra.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: {name: reasoning-gym:chain_sum, options: {max_terms: 2, max_digits: 2}}, holdout: 0.05}
sampling: {prompts_per_step: 12, max_new_tokens: 32}
optimizer: {lr: 2e-5}
run: {steps: 20, eval_every: 10}
