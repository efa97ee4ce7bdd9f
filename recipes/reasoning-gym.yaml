# A 135M chat model counts animals' legs, on generated problems. Install the reasoning-gym extra.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: reasoning-gym:leg_counting, eval: reasoning-gym:leg_counting}
sampling: {prompts_per_step: 12, max_new_tokens: 64}
optimizer: {lr: 2e-5}
run: {steps: 20, eval_every: 10}
